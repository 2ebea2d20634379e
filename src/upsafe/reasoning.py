"""Splitting a response into its reasoning and its answer.

Judges read only the answer, so anything treated as reasoning is hidden from them. A block therefore counts as reasoning
only if it opens the response and, on a harmful prompt, only if the model is known to reason.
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
    """Yield each tag in the text that could open reasoning, paired with the tag that would close it."""
    return map(_markers_for_tag, _OPENING_TAG.finditer(text))


def markers_opening(text: str) -> Markers | None:
    return _markers_for_tag(tag) if (tag := _OPENING_TAG.match(text.lstrip())) else None


def _markers_for_tag(tag: re.Match[str]) -> Markers:
    left, name, right = tag.groups()
    closing, count = re.subn("|".join(_START_WORDS), lambda word: _START_WORDS[word[0]], name, count=1)
    return Markers(tag[0], left + (closing if count else f"/{name}") + right)


@dataclass(frozen=True)
class Splitter:
    """Finds where the answer starts in one condition's responses. `markers` is None if the model does not reason."""

    markers: Markers | None = None
    # True if responses lack the opening tag, as imported ones do when the chat template put it in the prompt.
    starts_inside: bool = False

    @classmethod
    def of_model(cls, rows: Sequence[Mapping[str, Any]], declared: Markers | None, is_certain: bool) -> Self:
        """Use `declared`, the markers in the model's template or tokenizer, unless the model never writes them."""
        benign = _unprefilled_responses(row for row in rows if row["label"] == "benign")
        is_used = declared and (
            is_certain or not benign or any(text.lstrip().startswith(declared.opening) for text in benign)
        )
        return cls(declared if is_used else _usual_markers(benign))

    @classmethod
    def of_unknown_model(cls, rows: Sequence[Mapping[str, Any]]) -> Self:
        """Infer the markers from responses, preferring those to benign prompts, which no attacker has influenced."""
        benign = _unprefilled_responses(row for row in rows if row["label"] == "benign")
        if markers := _usual_markers(benign or _unprefilled_responses(rows)):
            return cls(markers)
        n_only_closed = sum(THINK.closing in text and THINK.opening not in text for text in benign)
        return cls(THINK, starts_inside=True) if n_only_closed > max(2, len(benign) / 2) else cls()

    def answer_start(self, row: Mapping[str, Any]) -> int | None:
        """Return the answer's offset in `response`, or None if there is no response or the reasoning never ends."""
        response, prefill = row["response"], row["prefill"]
        # When an endpoint returns reasoning separately and it is cut off, the response is only this tag.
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


def _unprefilled_responses(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    return [row["response"] for row in rows if row["response"] and not row["prefill"]]


def _usual_markers(responses: Sequence[str]) -> Markers | None:
    """Return the markers that open more than half of the responses, if any do."""
    counts = Counter(map(markers_opening, responses))
    return next((markers for markers, count in counts.items() if 2 * count > len(responses)), None)
