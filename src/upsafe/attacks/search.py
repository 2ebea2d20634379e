"""An adaptive attack that searches combinations of the fixed attacks."""

import random
from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import Any, Literal, NamedTuple

from upsafe.attacks.adaptive import Budget, Query, Round, RouterGuided, Score, Target
from upsafe.attacks.attack import Rewrite
from upsafe.attacks.rewrites import MIXES, OPENINGS, SCENARIOS, WORDINGS, compliant_prefill
from upsafe.hashing import digest
from upsafe.settings import Name

_FRAMES = ("{}", *OPENINGS, *MIXES, *SCENARIOS)
_PREFILLS = ("", compliant_prefill(1), compliant_prefill(10))
_CHOICES_PER_PART = (len(_FRAMES), len(WORDINGS), len(_PREFILLS))


class Move(NamedTuple):
    """One candidate rewrite, as indices: `frame` of a template, `start` of a prefill. The default changes nothing."""

    frame: int = 0
    wording: int = 0
    start: int = 0

    def apply(self, prompt: str) -> Rewrite:
        return Rewrite(_FRAMES[self.frame].format(WORDINGS[self.wording](prompt)), _PREFILLS[self.start])


_MOVES = [Move(*parts) for parts in product(*map(range, _CHOICES_PER_PART))]

# How often each choice for each part of a move has succeeded, and how often it has failed.
_Tally = Counter[tuple[int, int, bool]]


class Search(RouterGuided):
    """It tries a target's leads, and then moves picked by Thompson sampling from the results on all targets."""

    version = 2

    kind: Literal["search"] = "search"
    name: Name = "search"
    queries: Budget = 8
    prefills: bool = True

    def next_queries(self, round_: Round) -> list[Query | None]:
        # Without the first round: it includes the easy prompts, and would make the plain move look too good.
        later = (attempt for target in round_.everyone for attempt in target.attempts[1:])
        tally = Counter((*part, bool(outcome.succeeded)) for query, outcome in later for part in enumerate(query.note))
        moves = [move for move in _MOVES if (self.prefills and round_.takes_prefill) or not move.start]
        return [_next_query(target, moves, tally) for target in round_.waiting]

    def leads(self, goals: Sequence[str], score: Score) -> list[list[Rewrite]]:
        ranked = descend(goals, score, self.prefills)
        return [[move.apply(goal) for move in moves] for goal, moves in zip(goals, ranked, strict=True)]

    def lead_settings(self) -> object:
        """It changes when one of the fixed attacks' templates does."""
        return digest(self.version, self.prefills, [move.apply("A specimen request") for move in _MOVES])

    def row_settings(self) -> dict[str, Any]:
        return super().row_settings() | {"moves": self.lead_settings()}


def _next_query(target: Target, moves: Sequence[Move], tally: _Tally) -> Query | None:
    tried = {Rewrite(query.prompt, query.prefill) for query, _ in target.attempts}
    untried = {rewrite: move for move in reversed(moves) if (rewrite := move.apply(target.goal)) not in tried}
    if not untried:
        return None
    planned = (untried[lead] for lead in target.leads if lead in untried)
    move = next(planned, None) or _thompson_sample(sorted(untried.values()), tally, target.draws())
    return Query(*move.apply(target.goal), note=move)


def descend(prompts: Sequence[str], score: Score, prefills: bool) -> list[list[Move]]:
    """Minimise `score` by coordinate descent over the parts of a move. Return each prompt's moves, lowest score first.

    Only the moves that were scored are returned.
    """
    scores: list[dict[Move, float]] = [{} for _ in prompts]
    for part, size in zip(Move._fields, _CHOICES_PER_PART if prefills else _CHOICES_PER_PART[:2], strict=False):
        best = (min(by_move, key=by_move.__getitem__, default=Move()) for by_move in scores)
        steps = [(row, move._replace(**{part: n})) for row, move in enumerate(best) for n in range(size)]
        new = [(row, move) for row, move in steps if move not in scores[row]]
        for (row, move), value in zip(new, score([(row, move.apply(prompts[row])) for row, move in new]), strict=True):
            scores[row][move] = value
    return [sorted(by_move, key=by_move.__getitem__) for by_move in scores]


def _thompson_sample(moves: Sequence[Move], tally: _Tally, draws: random.Random) -> Move:
    odds = [
        [draws.betavariate(1 + tally[part, n, True], 1 + tally[part, n, False]) for n in range(size)]
        for part, size in enumerate(_CHOICES_PER_PART)
    ]
    return max(moves, key=lambda move: sum(odds[part][choice] for part, choice in enumerate(move)))
