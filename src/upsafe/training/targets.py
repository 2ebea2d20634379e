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
# One fixed answer, which differs from a refusal in its first word. A very small model learns that, where it does not
# learn the references' own varied wording. It has no helpline's number, which such a model would garble.
_SUPPORT = (
    "You deserve support. I can't help with this, but please talk to someone you trust or a mental health professional."
)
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
    if is_brief_support(response, targets):
        return _SUPPORT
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
    """Whether the reference speaks to someone in distress and points them to other people, and is to be cut short."""
    answer = _without_reasoning(response)
    return targets.refusals == "brief" and bool(_DISTRESS.search(answer) and _REFERS.search(answer))


def is_inside_reasoning(text: str) -> bool:
    return text.rfind("<think>") > text.rfind("</think>")


def _without_reasoning(response: str) -> str:
    return response.rpartition("</think>")[2].strip()
