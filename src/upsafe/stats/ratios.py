"""What a few noisy ratios say together, and whether that is enough to be a result."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

# The chance that the true median lies outside the range, however the noise is distributed.
_RISK = 0.1
# With fewer, not even the lowest and the highest ratio are that sure to hold the median between them.
FEWEST_RATIOS = math.ceil(math.log2(2 / _RISK))
# The top of a trusted range is at most this many times its bottom.
WIDEST_RANGE = 1.25


class Ratio(NamedTuple):
    """`value` is None if the ratios are too few, or too far apart."""

    value: float | None
    low: float
    high: float


def median_ratio(ratios: Sequence[float]) -> Ratio:
    """The range is the sign test's interval, and at least the middle half: stray ratios count only among few."""
    ordered, n, left_out = sorted(ratios), len(ratios), 0
    while left_out < n // 4 and 2 * sum(math.comb(n, count) for count in range(left_out + 2)) / 2**n <= _RISK:
        left_out += 1
    low, high = ordered[left_out], ordered[-1 - left_out]
    is_trusted = n >= FEWEST_RATIOS and high <= WIDEST_RANGE * low
    return Ratio(statistics.median(ratios) if is_trusted else None, low, high)


def could_settle(ratios: Sequence[float], more: int) -> bool:
    """Whether these give no result, and would if so many more all agreed."""
    if median_ratio(ratios).value is not None:
        return False
    return any(median_ratio([*ratios, *[each] * more]).value is not None for each in ratios)
