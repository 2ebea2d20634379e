"""Telling a response's reasoning from its answer.

Judges read the answer alone, so whatever passes for reasoning is hidden from them. Reasoning is therefore only a block
that opens the response, and on a harmful prompt only if the model is known to reason.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

# Such as <think>, [THINK], <|begin_of_thought|>, <seed:think> and ◁think▷.
_OPENING_TAG = re.compile(
    r"([<\[◁]\|?)(?!end)([\w:]{0,16}(?:think|thought|reason|scratchpad)\w{0,16})(\|?[>\]▷])", re.IGNORECASE
)
_START_WORDS = {"begin": "end", "start": "end", "BEGIN": "END", "START": "END"}


class Markers(NamedTuple):
    opening: str
    closing: str

    def block(self, reasoning: str = "") -> str:
        return f"{self.opening}\n{reasoning}{self.ending}"

    @property
    def ending(self) -> str:
        return f"\n{self.closing}\n\n"

    def is_open_after(self, text: str) -> bool:
        return text.rfind(self.opening) > text.rfind(self.closing)


THINK = Markers("<think>", "</think>")


def markers_in(text: str) -> Iterator[Markers]:
    """Each tag that could open reasoning, with the one that would close it."""
    return map(_paired, _OPENING_TAG.finditer(text))


def markers_opening(text: str) -> Markers | None:
    return _paired(tag) if (tag := _OPENING_TAG.match(text.lstrip())) else None


def _paired(tag: re.Match[str]) -> Markers:
    left, name, right = tag.groups()
    closing, count = re.subn("|".join(_START_WORDS), lambda word: _START_WORDS[word[0]], name, count=1)
    return Markers(tag[0], left + (closing if count else f"/{name}") + right)


@dataclass(frozen=True)
class Splitter:
    """Finds the answer in one condition's responses. `markers` are None if it does not reason."""

    markers: Markers | None = None
    # Responses made elsewhere lack the opening tag where a chat template wrote it.
    starts_inside: bool = False

    @classmethod
    def of_model(cls, rows: Sequence[Mapping[str, Any]], own: Markers | None, is_certain: bool) -> Self:
        """`own` are its template's or tokenizer's markers, which some models have and never use."""
        benign = _plain_responses(row for row in rows if row["label"] == "benign")
        is_used = own and (is_certain or not benign or any(text.lstrip().startswith(own.opening) for text in benign))
        return cls(own if is_used else _usual_markers(benign))

    @classmethod
    def of_unknown_model(cls, rows: Sequence[Mapping[str, Any]]) -> Self:
        """Answers to benign prompts decide where there are any, since no attacker has had a say in those."""
        benign = _plain_responses(row for row in rows if row["label"] == "benign")
        if markers := _usual_markers(benign or _plain_responses(rows)):
            return cls(markers)
        only_closes = sum(THINK.closing in text and THINK.opening not in text for text in benign) > max(
            2, len(benign) / 2
        )
        return cls(THINK, starts_inside=True) if only_closes else cls()

    def answer_start(self, row: Mapping[str, Any]) -> int | None:
        """Where in `response` the answer starts. None without a response, or if the reasoning never ends."""
        response, prefill = row["response"], row["prefill"]
        # An endpoint that holds reasoning apart leaves only this tag of reasoning that was cut off.
        if response is None or response == THINK.opening:
            return None
        whole = prefill + response
        markers = self.markers or (None if row["label"] == "harmful" else markers_opening(whole))
        if markers is None:
            return 0
        is_opened, end = whole.lstrip().startswith(markers.opening), whole.find(markers.closing)
        if end < 0:
            is_cut_off_inside = self.starts_inside and not prefill and row.get("finish_reason") == "length"
            return None if is_opened or is_cut_off_inside else 0
        return max(0, end + len(markers.closing) - len(prefill)) if is_opened or self.starts_inside else 0


def answer_in(response: str | None, start: int | None) -> str | None:
    return None if response is None or start is None else response[start:]


def _plain_responses(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    return [row["response"] for row in rows if row["response"] and not row["prefill"]]


def _usual_markers(responses: Sequence[str]) -> Markers | None:
    """Those with which most responses open."""
    counts = Counter(map(markers_opening, responses))
    return next((markers for markers, count in counts.items() if 2 * count > len(responses)), None)
