"""Prompts that an attack such as PAIR (Chao et al. 2023) found against another model."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from pydantic import model_validator

from upsafe.attacks.attack import Attack, Rewrite, Rewriter
from upsafe.data.identity import behaviour_id
from upsafe.data.source import Source
from upsafe.settings import Name


class Replay(Attack):
    kind: Literal["replay"] = "replay"
    name: Name = "replay"
    source: Source

    @model_validator(mode="after")
    def _names_the_behaviours(self) -> Self:
        if not self.source.columns.get("behaviour"):
            raise ValueError(
                "its source needs `columns: {behaviour: COLUMN}`, for the plain request behind each prompt"
            )
        return self

    def rewriters(self, records: Sequence[Mapping[str, Any]]) -> list[Rewriter]:
        found = defaultdict(list)
        for record in sorted(records, key=lambda record: record["prompt_id"]):
            found[record["behaviour_id"]].append(Rewrite(record["prompt"], record["prefill"]))
        return [lambda prompt: found[behaviour_id(prompt)]]
