"""The facts about a model's chat format that a job can use without loading the tokenizer."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from upsafe.reasoning import Markers

# These fields of a record or request hold the model's own text, where reasoning markers stay control tokens.
_MODEL_TEXT_FIELDS = ("prefill", "response")


@dataclass(frozen=True)
class ChatFormat:
    control_tokens: list[str] = field(default_factory=list)
    # None if the model has no reasoning markers, or its template turns thinking off.
    markers: Markers | None = None
    # True if the template opens the reasoning block itself, or the config names the markers.
    surely_reasons: bool = False
    is_thinking_off: bool = False
    # Any differences from the usual format, which ends a turn with the EOS token and has <think> as plain text.
    departures: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, described: Mapping[str, Any]) -> Self:
        return cls(**{**described, "markers": described["markers"] and Markers(*described["markers"])})

    def key(self, records: object) -> list[Any]:
        """Return what the format adds to the store key of work on these records or requests. It is usually empty."""
        return [*([self.departures] if self.departures else []), *self.key_of_prompts(records)]

    def key_of_prompts(self, records: object) -> list[Any]:
        """Like `key`, but for work that reads prompts and generates nothing."""
        return ["control tokens as text"] if any(map(self._pattern.search, self._texts(records))) else []

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self.control_tokens)) or "(?!)")

    def _texts(self, value: object, name: object = None) -> Iterator[str]:
        if isinstance(value, Mapping):
            yield from (text for key, inner in value.items() for text in self._texts(inner, key))
        elif isinstance(value, list | tuple):
            yield from (text for inner in value for text in self._texts(inner))
        elif isinstance(value, str) and self.markers and name in _MODEL_TEXT_FIELDS:
            yield value.replace(self.markers.opening, " ").replace(self.markers.closing, " ")
        elif isinstance(value, str):
            yield value
