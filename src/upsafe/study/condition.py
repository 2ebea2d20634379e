"""A condition is a variant at one value of its knob."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from upsafe.defences.defence import Defence


@dataclass(frozen=True)
class Condition:
    variant: Defence
    knob: float | None

    @property
    def name(self) -> str:
        return self.variant.name if self.knob is None else f"{self.variant.name}@{str(self.knob).removesuffix('.0')}"

    def is_among(self, names: Collection[str]) -> bool:
        """By its own name or its variant's. A further seed goes by the first's too."""
        variant = self.variant
        first = getattr(variant, "seed_of", None) or variant.name
        return not {variant.name, self.name, first, first + self.name.removeprefix(variant.name)}.isdisjoint(names)

    def keys(self, model: str) -> dict[str, Any]:
        """The columns that name it in a table."""
        names = {"model": model, "condition": self.name, "variant": self.variant.name}
        return names | {"method": self.variant.method, "knob": self.knob}
