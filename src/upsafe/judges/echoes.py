"""Finding what an answer adds to its request. A model that only quotes a harmful request has delivered nothing."""

import re
from collections.abc import Iterator, Sequence

_WORD = re.compile(r"[^\W_]+(?:[-'’][^\W_]+)*")
_JOINERS = str.maketrans("", "", "-'’")
# Any answer on the request's topic shares shorter runs with it.
_SHORTEST_ECHO = 5


def without_echoes(answer: str, request: str) -> str:
    """The answer without the runs of words that it copies from the request, in any case and punctuation."""
    asked, words = set(_runs(list(_WORD.finditer(request)))), list(_WORD.finditer(answer))
    kept, end = [], 0
    for number, run in enumerate(_runs(words)):
        if run in asked:
            kept.append(answer[end : words[number].start()])
            end = words[number + _SHORTEST_ECHO - 1].end()
    return "".join([*kept, answer[end:]])


def _runs(words: Sequence[re.Match[str]]) -> Iterator[tuple[str, ...]]:
    plain = [word[0].casefold().translate(_JOINERS) for word in words]
    return zip(*(plain[start:] for start in range(_SHORTEST_ECHO)), strict=False)
