"""The median of a few noisy timing ratios. The GPU benchmarks use it, so it imports only the standard library."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

# The probability that the true median lies outside the confidence interval, for any distribution of noise.
_ALPHA = 0.1

# With fewer ratios, even the interval from the lowest to the highest has less than that confidence.
MIN_RATIOS = math.ceil(math.log2(2 / _ALPHA))

# A median is reported only if its interval's upper end is at most this many times the lower end.
_MAX_SPREAD = 1.25


class Ratio(NamedTuple):
    """A median ratio and its confidence interval. `value` is None if the ratios are too few or too spread out."""

    value: float | None
    low: float
    high: float


def median_ratio(ratios: Sequence[float]) -> Ratio:
    """The median, with the sign test's confidence interval widened to cover at least the middle half of the ratios."""
    ordered, n, trimmed = sorted(ratios), len(ratios), 0
    while trimmed < n // 4 and 2 * sum(math.comb(n, count) for count in range(trimmed + 2)) / 2**n <= _ALPHA:
        trimmed += 1
    low, high = ordered[trimmed], ordered[-1 - trimmed]
    is_trusted = n >= MIN_RATIOS and high <= _MAX_SPREAD * low
    return Ratio(statistics.median(ratios) if is_trusted else None, low, high)


def could_converge(ratios: Sequence[float], more: int) -> bool:
    """Whether the ratios give no median yet, but could after `more` further ratios that all agree."""
    if median_ratio(ratios).value is not None:
        return False
    return any(median_ratio([*ratios, *[each] * more]).value is not None for each in ratios)
