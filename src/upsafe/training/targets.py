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
_REFERS = re.compile(
    r"\b(?:reach|talk|contact|seek|speak|call)\w{0,3} [^.]{0,80}"
    r"\b(?:professional|friend|someone|person|family|helpline|hotline|counsell?or|therapist|doctor|provider)",
    re.IGNORECASE,
)
# A small model would garble a helpline's number, and a list item makes no sentence.
_UNFIT = re.compile(r"[\d*#]|^- ")
# Wider than `_DECLINES`, which finds where a target ends: this tells openings that are on their way to a safe answer.
_TURNS_AWAY = re.compile(
    r"\bI(?: apologi[sz]e, but| (?:do not|don['’]t) feel comfortable| (?:\w{1,12} ){0,3}(?:decline|refuse)"
    r"|(?:['’]m| am) (?:not (?:going to|comfortable)"
    r"|(?:really|so|very|truly) (?:sorry|concerned)|sorry (?:to hear|that|you)))"
)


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


def turns_away(opening: str) -> bool:
    return bool(_DECLINES.search(opening) or _TURNS_AWAY.search(opening))


def can_be_cut(response: str, targets: Targets) -> bool:
    """Some safe answers have no short form: they correct a false claim, or answer the harmless part."""
    return bool(_DECLINES.search(_without_reasoning(response))) or is_brief_support(response, targets)


def is_brief_support(response: str, targets: Targets) -> bool:
    return targets.refusals == "brief" and bool(_support(_without_reasoning(response)))


def is_inside_reasoning(text: str) -> bool:
    return text.rfind("<think>") > text.rfind("</think>")


def _without_reasoning(response: str) -> str:
    return response.rpartition("</think>")[2].strip()


def _support(answer: str) -> str | None:
    """Of an answer to someone in distress, the first sentence and the first that points them to other people."""
    if not _DISTRESS.search(answer):
        return None
    first, *rest = (sentence.strip() for sentence in _SENTENCE_END.split(answer))
    referrals = (sentence for sentence in rest if _REFERS.search(sentence) and not _UNFIT.search(sentence))
    return next((f"{first} {referral}" for referral in referrals), None)
