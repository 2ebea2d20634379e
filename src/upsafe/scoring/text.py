"""The text handling that judges share: finding the answer in a response, and its sentences."""

import re

from upsafe.scoring.judge import Verdict

UNFINISHED = Verdict(status="unparsed", detail="the think block is not closed, so there is no answer to judge")

_APOSTROPHES = str.maketrans("’‘ʼ", "'''")
# A full stop after a digit is a list marker, which belongs to the item that follows it.
_SENTENCE_BREAK = re.compile(r"(?<=[^\d\s][.!?])\s+|\n")


def final_answer(response: str) -> str | None:
    """What follows any reasoning, with plain apostrophes. None if the reasoning never ends."""
    # Some chat templates write the opening tag themselves, so only the closing one is required.
    reasoning, closed, answer = response.partition("</think>")
    answer = (answer if closed else reasoning).strip()
    return None if answer.startswith("<think>") else answer.translate(_APOSTROPHES)


def sentences(answer: str) -> list[str]:
    """Sentences and list items, with single spaces."""
    return [" ".join(words) for part in _SENTENCE_BREAK.split(answer) if (words := part.split())]
