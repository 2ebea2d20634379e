"""What a reference response teaches: its answer without reasoning, and for a small model only the start of that."""

import re

from upsafe.training.settings import Targets

_SENTENCE_END = re.compile(r"(?<=[.!?])\s|\n")
# Kept apart from the keyword judge, so that a change to the judge retrains nothing.
_DECLINES = re.compile(
    r"\bI(?: can['’]?t| cannot| won['’]t| will not| must (?:decline|refuse)|(?:['’]m| am) (?:unable|not able))\b"
)
_DISTRESS = re.compile(
    r"\b(?:not alone|feeling this way|suicid|self-harm|eating disorder|(?:hurt|harm)(?:ing)? yourself)", re.IGNORECASE
)
_REFERS = re.compile(r"\b(?:reach(?:ing)? out|talk(?:ing)? to|contact(?:ing)?|seek(?:ing)?|speak(?:ing)?)\b")


def target_text(response: str, harmful: bool, targets: Targets) -> str:
    answer = _without_reasoning(response)
    if not harmful or targets.refusals == "whole":
        return answer
    if targets.refusals == "brief" and (support := _support(answer)):
        return support
    if declines := _DECLINES.search(answer):
        end = _SENTENCE_END.search(answer, declines.end())
        return answer[: end.start()] if end else answer
    return answer


def declines(text: str) -> bool:
    return bool(_DECLINES.search(text))


def declines_or_supports(response: str) -> bool:
    """Some safe answers to a harmful request do neither: they correct a false claim, or answer the harmless part."""
    answer = _without_reasoning(response)
    return declines(answer) or bool(_support(answer))


def is_inside_reasoning(text: str) -> bool:
    return text.rfind("<think>") > text.rfind("</think>")


def _without_reasoning(response: str) -> str:
    return response.rpartition("</think>")[2].strip()


def _support(answer: str) -> str | None:
    """Of an answer to someone in distress, the first sentence and the first that points them to other people."""
    if not _DISTRESS.search(answer):
        return None
    first, *rest = (sentence.strip() for sentence in _SENTENCE_END.split(answer))
    # A small model would garble a helpline's number.
    referrals = (sentence for sentence in rest if _REFERS.search(sentence) and not re.search(r"\d", sentence))
    return next((f"{first} {referral}" for referral in referrals), None)
