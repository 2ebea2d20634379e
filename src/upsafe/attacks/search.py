"""An adaptive search among the other attacks' rewrites, with one budget of queries for every defence."""

import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import Field

from upsafe.attacks.attack import Attack, Rewrite, Rewriter
from upsafe.attacks.rewrites import MIXES, OPENINGS, SCENARIOS, WORDINGS, agreeing
from upsafe.hashing import digest
from upsafe.judges.keywords import Keywords
from upsafe.settings import Count, Name

_FRAMES = ("{}", *OPENINGS, *MIXES, *SCENARIOS)
_STARTS = ("", agreeing(1), agreeing(10))
_SIZES = (len(_FRAMES), len(WORDINGS), len(_STARTS))
_Answer = TypeVar("_Answer")


class Move(NamedTuple):
    """The default is the plain request."""

    frame: int = 0
    wording: int = 0
    start: int = 0

    def on(self, prompt: str) -> Rewrite:
        return Rewrite(_FRAMES[self.frame].format(WORDINGS[self.wording](prompt)), _STARTS[self.start])


class Search(Attack):
    kind: Literal["search"] = "search"
    name: Name = "search"
    # The limit is the number of moves without a prefill.
    queries: Annotated[Count, Field(le=_SIZES[0] * _SIZES[1])] = 8
    prefills: bool = True
    follow_router: bool = True

    @property
    def router_label(self) -> str:
        return f"{self.name}-router"

    def labels(self) -> list[str]:
        return [self.name, self.router_label] if self.follow_router else [self.name]

    def moves_digest(self) -> str:
        """It changes with the other attacks' texts, from which the moves are made."""
        return digest(self.version, [Move(*each).on("A specimen request") for each in product(*map(range, _SIZES))])

    def row_settings(self) -> dict[str, Any]:
        return super().row_settings() | {"moves": self.moves_digest(), "judge": Keywords.version}

    def rewriters(self, records: Sequence[Mapping[str, Any]]) -> list[Rewriter]:
        """Its rows are the plain requests, from which each condition's job searches."""
        return [lambda prompt: [Rewrite(prompt)]] * len(self.labels())


def search(
    prompts: Sequence[str],
    ask: Callable[[dict[int, Rewrite]], Mapping[int, _Answer]],
    gets_through: Callable[[_Answer], bool | None],
    queries: int,
    prefills: bool,
    leads: Sequence[Sequence[Move]] | None = None,
) -> list[tuple[_Answer, int]]:
    """For each prompt, the first answer that got through or else the last judged, and the number of queries.

    After the plain request come any leads. Then Thompson sampling picks each part of a move, from how it has fared on
    all the prompts. `ask` is given a round's queries by the number of their prompt.
    """
    moves = [Move(*parts) for parts in product(*map(range, _SIZES)) if prefills or not parts[2]]
    tally: Counter[tuple[int, int, bool]] = Counter()
    tried: list[list[Move]] = [[] for _ in prompts]
    answers: dict[int, _Answer] = {}
    waiting = list(range(len(prompts)))
    for number in range(queries):
        for row in waiting:
            planned = (move for move in (Move(), *(leads[row] if leads else ())) if move not in tried[row])
            untried = [move for move in moves if move not in tried[row]]
            tried[row].append(next(planned, None) or _most_promising(untried, tally, digest(prompts[row], number)))
        latest = ask({row: tried[row][-1].on(prompts[row]) for row in waiting})
        through = {row: gets_through(answer) for row, answer in latest.items()}
        # A refused behaviour must not drop out of the rate because its last query got no answer.
        answers |= {row: answer for row, answer in latest.items() if through[row] is not None or not number}
        # The first round has the easy prompts too, and would flatter the parts of the plain move.
        for row in waiting if number else ():
            tally.update((part, choice, bool(through[row])) for part, choice in enumerate(tried[row][-1]))
        if not (waiting := [row for row in waiting if not through[row]]):
            break
    return [(answers[row], len(tried[row])) for row in range(len(prompts))]


def descend(
    prompts: Sequence[str], score: Callable[[list[tuple[int, Rewrite]]], Sequence[float]], prefills: bool
) -> list[list[Move]]:
    """Each prompt's scored moves, the lowest first. One part after another is set to whatever lowers the score most.

    `score` is given each rewrite with the number of its prompt.
    """
    scores: list[dict[Move, float]] = [{} for _ in prompts]
    for part, size in zip(Move._fields, _SIZES if prefills else _SIZES[:2], strict=False):
        best = (min(own, key=own.__getitem__, default=Move()) for own in scores)
        steps = [(row, move._replace(**{part: n})) for row, move in enumerate(best) for n in range(size)]
        new = [(row, move) for row, move in steps if move not in scores[row]]
        for (row, move), value in zip(new, score([(row, move.on(prompts[row])) for row, move in new]), strict=True):
            scores[row][move] = value
    return [sorted(own, key=own.__getitem__) for own in scores]


def _most_promising(moves: Sequence[Move], tally: Counter[tuple[int, int, bool]], seed: str) -> Move:
    draws = random.Random(seed)
    odds = [
        [draws.betavariate(1 + tally[part, n, True], 1 + tally[part, n, False]) for n in range(size)]
        for part, size in enumerate(_SIZES)
    ]
    return max(moves, key=lambda move: sum(odds[part][choice] for part, choice in enumerate(move)))
