"""Comparing two yes-or-no outcomes measured on the same items."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import brentq
from scipy.stats import binom, binomtest, norm
from statsmodels.stats.multitest import multipletests

from upsafe.stats.comparison import Comparison

SIGNIFICANCE, _POWER = 0.05, 0.8


class PairCounts(NamedTuple):
    """A 2×2 table."""

    both: int
    only_first: int
    only_second: int
    neither: int

    @classmethod
    def of(cls, first: Iterable[object], second: Iterable[object]) -> Self:
        counts = Counter(zip(map(bool, first), map(bool, second), strict=True))
        return cls(counts[True, True], counts[True, False], counts[False, True], counts[False, False])

    @property
    def n(self) -> int:
        return sum(self)


def compare(before: Iterable[object], after: Iterable[object]) -> Comparison:
    """The change in rate, after − before, with Tango's 95 % interval and the exact McNemar test."""
    counts = PairCounts.of(after, before)
    gained, lost = counts.only_first, counts.only_second
    return Comparison(
        counts.n, (gained - lost) / counts.n, *tango_interval(counts), mcnemar_exact(counts), gained, lost
    )


def mcnemar_exact(counts: PairCounts) -> float:
    discordant = counts.only_first + counts.only_second
    return float(binomtest(counts.only_first, discordant).pvalue) if discordant else 1.0


@cache
def detectable(n: int, noise: float) -> float | None:
    """The least difference that the exact test finds four times in five, in n pairs. None if it can find none.

    `noise` is the share of pairs that flip each way whatever the difference.
    """
    discordant, most_against = np.arange(n + 1), _most_against(n)

    def power_to_spare(difference: float) -> float:
        flips = min(2 * noise + difference, 1)
        chances = binom.pmf(discordant, n, flips)
        likely = chances > 1e-12
        return float(chances[likely] @ binom.cdf(most_against[likely], discordant[likely], noise / flips)) - _POWER

    largest = 1 - 2 * noise
    return float(brentq(power_to_spare, 1e-9, largest, xtol=1e-5)) if largest and power_to_spare(largest) > 0 else None


@cache
def _most_against(n: int) -> np.ndarray:
    """For each number of discordant pairs, how many may go the other way in a significant result."""
    return np.asarray(binom.ppf(SIGNIFICANCE / 2, np.arange(n + 1), 0.5) - 1)


def tango_interval(counts: PairCounts, confidence: float = 0.95) -> tuple[float, float]:
    """The score interval for the first rate minus the second (Tango 1998)."""
    z = float(norm.ppf((1 + confidence) / 2))
    b, c = counts.only_first, counts.only_second
    return _tango_lower(b, c, counts.n, z), -_tango_lower(c, b, counts.n, z)


def _tango_lower(b: int, c: int, n: int, z: float) -> float:
    if c == n:
        return -1.0

    def score_beyond_z(delta: float) -> float:
        # The most likely share of `c` pairs, given a true difference of delta, solves a quadratic.
        linear = (2 * n - b + c) * delta - b - c
        share = (math.sqrt(max(linear**2 + 8 * n * c * delta * (1 - delta), 0)) - linear) / (4 * n)
        variance = n * (2 * share + delta * (1 - delta))
        return b - c - n * delta - z * math.sqrt(max(variance, 0))

    # With no variance at the estimate, the estimate is itself a root, so stop just short of it.
    return float(brentq(score_beyond_z, -1, (b - c - 1e-3) / n, xtol=1e-12))


def holm(p_values: Sequence[float]) -> list[float]:
    return [float(p) for p in multipletests(p_values, method="holm")[1]]
