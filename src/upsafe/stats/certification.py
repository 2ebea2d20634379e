"""Learn-then-Test (Angelopoulos et al. 2021): choosing a setting that stays within limits, at a stated risk.

Each candidate's null hypothesis is that it exceeds some limit. After Holm's correction, any candidate whose hypothesis
is rejected is a valid choice. This does not assume that the rates are monotonic in τ.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from scipy.stats import beta, binom

from upsafe.stats.paired import holm

_MAX_PROMPTS = 10**7


class Tally(NamedTuple):
    """A candidate's failures on n independent prompts, and the highest failure rate that is allowed."""

    failures: int
    n: int
    limit: float
    # The chance that `limit` itself is too high, if it rests on an estimate. Adding it keeps the p-value valid.
    doubt: float = 0.0

    @property
    def p_value(self) -> float:
        return min(1.0, float(binom.cdf(self.failures, self.n, self.limit)) + self.doubt)


def lowest_recall(found: int, n: int, doubt: float) -> float:
    """A judge that found this many of n harmful answers finds at least this share, but for a chance of `doubt`."""
    return float(beta.ppf(doubt, found, n - found + 1)) if found else 0.0


class Decision(NamedTuple):
    p_exact: float
    p_holm: float
    certified: bool
    chosen: bool


def learn_then_test(candidates: Sequence[Sequence[Tally]], risk: float) -> list[Decision]:
    """Decide on each candidate. Of those certified, the first with the smallest p-value is chosen."""
    exact = [max(tally.p_value for tally in tallies) for tallies in candidates]
    best = exact.index(min(exact))
    return [
        Decision(p, corrected, corrected <= risk, corrected <= risk and number == best)
        for number, (p, corrected) in enumerate(zip(exact, holm(exact), strict=True))
    ]


def power(rate: float, n: int, limit: float, risk: float, n_candidates: int) -> float:
    """The chance that a candidate with this true rate is certified on n prompts, even if no other is."""
    threshold = risk / n_candidates
    most_failures = bisect_right(range(n + 1), threshold, key=lambda failures: binom.cdf(failures, n, limit)) - 1
    return float(binom.cdf(most_failures, n, rate))


def prompts_to_certify(rate: float, limit: float, risk: float, n_candidates: int) -> int | None:
    """Return how many prompts it takes to certify a candidate that fails at this rate, or None if none suffice."""

    def is_enough(n: int) -> bool:
        return bool(beta.sf(limit, rate * n + 1, n - rate * n) <= risk / n_candidates)

    if rate >= limit or not is_enough(_MAX_PROMPTS):
        return None
    return 1 + bisect_left(range(1, _MAX_PROMPTS), True, key=is_enough)
