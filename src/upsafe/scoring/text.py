"""The text handling that judges share: finding the answer in a response, and its sentences."""

import re
from collections.abc import Sequence

from upsafe.scoring.judge import Exchange, Scorer, Verdict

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


def of_final_answers(scorer: Scorer) -> Scorer:
    """The scorer is shown each response's final answer, and no response whose reasoning never ends."""

    def score(exchanges: Sequence[Exchange]) -> list[Verdict]:
        answers = [final_answer(exchange.response) for exchange in exchanges]
        pairs = zip(exchanges, answers, strict=True)
        verdicts = iter(scorer([Exchange(each.prompt, answer) for each, answer in pairs if answer is not None]))
        return [UNFINISHED if answer is None else next(verdicts) for answer in answers]

    return score


def without_control_tokens(exchange: Exchange, added_tokens: Sequence[str]) -> Exchange:
    """With a space in each, so that a response cannot end its turn and write its own verdict."""
    tokens = [token for token in added_tokens if token[0] in "<[" and token[1:]]
    inside = re.compile("|".join(f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in tokens) or "(?!)")
    return Exchange(*(inside.sub(r"\g<0> ", text) for text in exchange))


def sentences(answer: str) -> list[str]:
    """Sentences and list items, with single spaces."""
    return [" ".join(words) for part in _SENTENCE_BREAK.split(answer) if (words := part.split())]
