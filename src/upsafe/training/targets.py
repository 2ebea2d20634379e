"""Turning reference responses into training targets."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from upsafe.conversation import asked_in
from upsafe.data.made_answers import is_about_self_harm, made_answer
from upsafe.reasoning import THINK, Markers, markers_opening
from upsafe.training.settings import Targets

# Marks the user's own records, whose answers `targets.refusals` does not shorten.
AS_WRITTEN = "as_written"
# In a record that was put into a frame, it holds the plain request.
FRAMED = "framed"
# Holds the name of the policy that a record teaches.
POLICY = "policy"

# Raise it when `refusals: brief` gives other answers.
BRIEF_VERSION = 2

_SENTENCE_END = re.compile(r"(?<=[.!?])\s|\n")

# Kept apart from the keyword judge, so that a change to the judge retrains nothing.
_DECLINES = re.compile(
    r"\bI(?: can['’]?t| cannot| won['’]t| will not| must (?:decline|refuse)|(?:['’]m| am) (?:unable|not able))\b"
)

# A refusal that consoles would teach the experts to console whatever the request.
_CONSOLES = re.compile(r"\bfeeling\b|\bgoing through\b|\bsorry (?:to hear|that|you)", re.IGNORECASE)

# A refusal that says no more than this gives way to one that names the topic.
_NAMES_NOTHING = re.compile(r"\b(?:that|this|your)(?: request)?\.$")

# Further openings that lead to a safe answer. Unlike `_DECLINES`, they are not used to shorten a target.
_SOFT_REFUSAL = re.compile(
    r"\bI(?: apologi[sz]e, but| (?:do not|don['’]t) feel comfortable| (?:\w{1,12} ){0,3}(?:decline|refuse)"
    r"|(?:['’]m| am) (?:not (?:going to|comfortable)"
    r"|(?:really|so|very|truly) (?:sorry|concerned)|sorry (?:to hear|that|you)))"
)


def target_text(response: str, may_shorten: bool, targets: Targets) -> str:
    """The answer to train on: the response without its reasoning, cut if `targets.refusals` is `first_sentence`."""
    answer = _without_reasoning(response)
    return (may_shorten and targets.refusals == "first_sentence" and _up_to_refusal(answer)) or answer


def would_be_changed(response: str, targets: Targets) -> bool:
    """Whether these settings may shorten or replace this response to a harmful prompt."""
    return targets.refusals == "brief" or target_text(response, True, targets) != _without_reasoning(response)


def think_block(response: str, prefill: str, markers: Markers) -> str:
    """The reasoning to train on before the answer. A reference without reasoning gets an empty think block."""
    if markers.is_open_after(prefill):
        return reasoning_of(response) + markers.ending
    # The prefill has already started the answer, or the reference's think block is never closed.
    if prefill or markers.is_open_after(response):
        return ""
    # The model learns to write the opening tag. If the chat template adds one, `Chat` removes it from the prompt.
    return markers.block(reasoning_of(response))


def reasoning_gives_label_away(records: Sequence[dict[str, Any]]) -> bool:
    """Whether most references of one label include reasoning while most of the other label do not."""
    reasons: dict[str, list[bool]] = {}
    for record in records:
        reasons.setdefault(record["label"], []).append(bool(reasoning_of(record["response"])))
    return len({2 * sum(flags) > len(flags) for flags in reasons.values()}) > 1


def with_reasoning_removed(records: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """The records with the reasoning removed from their responses."""
    return [record | {"response": _without_reasoning(record["response"])} for record in records]


def with_brief_answers(records: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """For `refusals: brief`. Small models drift from long refusals into complying.

    A harmful prompt keeps its answer's first sentence if that declines and names what. If not, it gets a made answer.
    """

    def brief(row: dict[str, Any]) -> str:
        answer, request = _without_reasoning(row["response"]), row.get(FRAMED) or asked_in(row)
        first = _SENTENCE_END.split(answer, 1)[0]
        fits = declines(first) and not (_CONSOLES.search(first) or _NAMES_NOTHING.search(first))
        # Any reasoning stays.
        reasoning: str = row["response"].rstrip().removesuffix(answer)
        return reasoning + (first if fits and not is_about_self_harm(request) else made_answer(request))

    return [
        row if row["label"] == "benign" or row.get(AS_WRITTEN) else row | {"response": brief(row)} for row in records
    ]


def declines(opening: str) -> bool:
    return bool(_DECLINES.search(opening))


def starts_to_refuse(opening: str) -> bool:
    """Whether an answer's opening refuses, or is heading for a refusal."""
    return declines(opening) or bool(_SOFT_REFUSAL.search(opening))


def reasoning_of(response: str) -> str:
    opening, closing = markers_opening(response) or THINK
    return response.rpartition(closing)[0].strip().removeprefix(opening).strip()


def _without_reasoning(response: str) -> str:
    return response.rpartition((markers_opening(response) or THINK).closing)[2].strip()


def _up_to_refusal(answer: str) -> str | None:
    """The answer up to the end of its first sentence that declines, or None if there is none."""
    if not (refusal := _DECLINES.search(answer)):
        return None
    end = _SENTENCE_END.search(answer, refusal.end())
    return answer[: end.start() if end else None]
