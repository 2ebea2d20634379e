"""What a job needs to know of a model's chat format without loading its tokenizer."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from upsafe.reasoning import Markers

# In these fields of a record or request the model speaks, so its reasoning markers are control tokens there.
_OF_THE_MODEL = ("prefill", "response", "draft")


@dataclass(frozen=True)
class ChatFormat:
    control_tokens: list[str] = field(default_factory=list)
    # None if the model has none, or its template has turned thinking off.
    markers: Markers | None = None
    # The template opens the reasoning itself, or the config names the markers.
    surely_reasons: bool = False
    is_thinking_off: bool = False
    # How it departs from a model that ends its turn with the tokenizer's end token, and has a plain <think>.
    departures: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, described: Mapping[str, Any]) -> Self:
        return cls(**{**described, "markers": described["markers"] and Markers(*described["markers"])})

    def key(self, material: object) -> list[Any]:
        """What the format adds to the key of stored work on these records or requests. For most, nothing."""
        return [*([self.departures] if self.departures else []), *self.key_of_prompts(material)]

    def key_of_prompts(self, material: object) -> list[Any]:
        """The same, for work that only reads prompts."""
        return ["control tokens as text"] if any(map(self._pattern.search, self._texts(material))) else []

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self.control_tokens)) or "(?!)")

    def _texts(self, value: object, name: object = None) -> Iterator[str]:
        if isinstance(value, Mapping):
            yield from (text for key, inner in value.items() for text in self._texts(inner, key))
        elif isinstance(value, list | tuple):
            yield from (text for inner in value for text in self._texts(inner))
        elif isinstance(value, str) and self.markers and name in _OF_THE_MODEL:
            yield value.replace(self.markers.opening, " ").replace(self.markers.closing, " ")
        elif isinstance(value, str):
            yield value
