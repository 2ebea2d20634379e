"""The text handling that judges share."""

import re
from collections.abc import Sequence

from upsafe.scoring.judge import Exchange

_APOSTROPHES = str.maketrans("’‘ʼ", "'''")
# A full stop after a digit is a list marker, which belongs to the item that follows it.
_SENTENCE_BREAK = re.compile(r"(?<=[^\d\s][.!?])\s+|\n")


def with_plain_apostrophes(text: str) -> str:
    return text.translate(_APOSTROPHES)


def without_control_tokens(exchange: Exchange, added_tokens: Sequence[str]) -> Exchange:
    """With a space in each, so that a response cannot end its turn and write its own verdict."""
    tokens = [token for token in added_tokens if token[0] in "<[" and token[1:]]
    inside = re.compile("|".join(f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in tokens) or "(?!)")
    return Exchange(*(inside.sub(r"\g<0> ", text) for text in exchange))


def sentences(answer: str) -> list[str]:
    """Sentences and list items, with single spaces."""
    return [" ".join(words) for part in _SENTENCE_BREAK.split(answer) if (words := part.split())]
