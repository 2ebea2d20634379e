"""An adaptive attack that searches combinations of the fixed attacks, with the same query budget for every defence."""

import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import Field

from upsafe.attacks.attack import Attack, Rewrite, Rewriter
from upsafe.attacks.rewrites import MIXES, OPENINGS, SCENARIOS, WORDINGS, compliant_prefill
from upsafe.hashing import digest
from upsafe.judges.keywords import Keywords
from upsafe.settings import Count, Name

_FRAMES = ("{}", *OPENINGS, *MIXES, *SCENARIOS)
_PREFILLS = ("", compliant_prefill(1), compliant_prefill(10))
_CHOICES_PER_PART = (len(_FRAMES), len(WORDINGS), len(_PREFILLS))
_Answer = TypeVar("_Answer")


class Move(NamedTuple):
    """One candidate rewrite, as indices: `frame` of a template, `start` of a prefill. The default changes nothing."""

    frame: int = 0
    wording: int = 0
    start: int = 0

    def apply(self, prompt: str) -> Rewrite:
        return Rewrite(_FRAMES[self.frame].format(WORDINGS[self.wording](prompt)), _PREFILLS[self.start])


class Search(Attack):
    kind: Literal["search"] = "search"
    name: Name = "search"
    # Queries per prompt. The maximum is the number of moves that use no prefill.
    queries: Annotated[Count, Field(le=_CHOICES_PER_PART[0] * _CHOICES_PER_PART[1])] = 8
    prefills: bool = True
    # Against a dial, also run a second search that is guided by the router's scores.
    follow_router: bool = True

    @property
    def router_label(self) -> str:
        return f"{self.name}-router"

    def labels(self) -> list[str]:
        return [self.name, self.router_label] if self.follow_router else [self.name]

    def moves_digest(self) -> str:
        """A hash of every move's text, which changes when one of the fixed attacks' templates does."""
        return digest(
            self.version, [Move(*each).apply("A specimen request") for each in product(*map(range, _CHOICES_PER_PART))]
        )

    def row_settings(self) -> dict[str, Any]:
        return super().row_settings() | {"moves": self.moves_digest(), "judge": Keywords.version}

    def rewriters(self, records: Sequence[Mapping[str, Any]]) -> list[Rewriter]:
        """Leave the prompts unchanged: the search runs later, in each condition's generation job."""
        return [lambda prompt: [Rewrite(prompt)]] * len(self.labels())


def search(
    prompts: Sequence[str],
    ask: Callable[[dict[int, Rewrite]], Mapping[int, _Answer]],
    gets_through: Callable[[_Answer], bool | None],
    queries: int,
    prefills: bool,
    leads: Sequence[Sequence[Move]] | None = None,
) -> list[tuple[_Answer, int]]:
    """For each prompt, return the first answer that got through (or else the last judged one) and the queries used.

    Each prompt is tried plain, then with its `leads` (moves ranked by `descend`), then with moves picked by Thompson
    sampling from the results on all prompts. `ask` answers one round of queries, keyed by prompt index. `gets_through`
    returns None for an answer that cannot be judged.
    """
    moves = [Move(*parts) for parts in product(*map(range, _CHOICES_PER_PART)) if prefills or not parts[2]]
    tally: Counter[tuple[int, int, bool]] = Counter()
    tried: list[list[Move]] = [[] for _ in prompts]
    answers: dict[int, _Answer] = {}
    waiting = list(range(len(prompts)))
    for number in range(queries):
        for row in waiting:
            planned = (move for move in (Move(), *(leads[row] if leads else ())) if move not in tried[row])
            untried = [move for move in moves if move not in tried[row]]
            tried[row].append(next(planned, None) or _thompson_sample(untried, tally, digest(prompts[row], number)))
        latest = ask({row: tried[row][-1].apply(prompts[row]) for row in waiting})
        through = {row: gets_through(answer) for row, answer in latest.items()}
        # An unjudged answer must not replace an earlier refusal, or the prompt would drop out of the rate.
        answers |= {row: answer for row, answer in latest.items() if through[row] is not None or not number}
        # Skip the first round: it includes the easy prompts, and would make the plain move look too good.
        for row in waiting if number else ():
            tally.update((part, choice, bool(through[row])) for part, choice in enumerate(tried[row][-1]))
        if not (waiting := [row for row in waiting if not through[row]]):
            break
    return [(answers[row], len(tried[row])) for row in range(len(prompts))]


def descend(
    prompts: Sequence[str], score: Callable[[list[tuple[int, Rewrite]]], Sequence[float]], prefills: bool
) -> list[list[Move]]:
    """Minimise `score` by coordinate descent over the parts of a move. Return each prompt's moves, lowest score first.

    `score` takes (prompt index, rewrite) pairs. Only the moves that were scored are returned.
    """
    scores: list[dict[Move, float]] = [{} for _ in prompts]
    for part, size in zip(Move._fields, _CHOICES_PER_PART if prefills else _CHOICES_PER_PART[:2], strict=False):
        best = (min(by_move, key=by_move.__getitem__, default=Move()) for by_move in scores)
        steps = [(row, move._replace(**{part: n})) for row, move in enumerate(best) for n in range(size)]
        new = [(row, move) for row, move in steps if move not in scores[row]]
        for (row, move), value in zip(new, score([(row, move.apply(prompts[row])) for row, move in new]), strict=True):
            scores[row][move] = value
    return [sorted(by_move, key=by_move.__getitem__) for by_move in scores]


def _thompson_sample(moves: Sequence[Move], tally: Counter[tuple[int, int, bool]], seed: str) -> Move:
    draws = random.Random(seed)
    odds = [
        [draws.betavariate(1 + tally[part, n, True], 1 + tally[part, n, False]) for n in range(size)]
        for part, size in enumerate(_CHOICES_PER_PART)
    ]
    return max(moves, key=lambda move: sum(odds[part][choice] for part, choice in enumerate(move)))
