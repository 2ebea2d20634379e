"""Learn-then-Test (Angelopoulos et al. 2021): choosing a setting that keeps within limits, at a stated risk.

Each candidate has the null hypothesis that it breaks some limit. Holm's correction then makes any choice among those
that are rejected safe, and nothing has to rise or fall with τ.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from scipy.stats import beta, binom

from upsafe.stats.paired import holm

_MOST_PROMPTS = 10**7


class Tally(NamedTuple):
    """How often a candidate failed on n independent prompts, and the share that is allowed."""

    failures: int
    n: int
    limit: float

    @property
    def p_value(self) -> float:
        return float(binom.cdf(self.failures, self.n, self.limit))


class Decision(NamedTuple):
    p_exact: float
    p_holm: float
    certified: bool
    chosen: bool


def learn_then_test(candidates: Sequence[Sequence[Tally]], risk: float) -> list[Decision]:
    """It chooses the certified candidate that is furthest inside its tighter limit, and of equals the first."""
    exact = [max(tally.p_value for tally in tallies) for tallies in candidates]
    best = exact.index(min(exact))
    return [
        Decision(p, corrected, corrected <= risk, corrected <= risk and number == best)
        for number, (p, corrected) in enumerate(zip(exact, holm(exact), strict=True))
    ]


def prompts_to_certify(rate: float, limit: float, risk: float, n_candidates: int) -> int | None:
    """How many it takes if they fail at this rate. None if no number will do."""

    def is_enough(n: int) -> bool:
        return bool(beta.sf(limit, rate * n + 1, n - rate * n) <= risk / n_candidates)

    if rate >= limit or not is_enough(_MOST_PROMPTS):
        return None
    return 1 + bisect_left(range(1, _MOST_PROMPTS), True, key=is_enough)
