"""Intervals for rates, and paired comparisons of yes-or-no outcomes, with one or several rows per behaviour."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import brentq
from scipy.stats import beta, binom, binomtest, norm, t
from statsmodels.stats.multitest import multipletests

from upsafe.stats.comparison import Comparison

SIGNIFICANCE, _POWER = 0.05, 0.8
_RESAMPLES = 4000


def clopper_pearson(successes: int, n: int, confidence: float = 0.95) -> tuple[float, float]:
    """Return the exact interval for a rate. It is conservative, and has non-zero width even at 0 and 100 %."""
    interval = binomtest(successes, n).proportion_ci(confidence, method="exact")
    return float(interval.low), float(interval.high)


class PairCounts(NamedTuple):
    """The 2×2 table of two paired yes-or-no outcomes."""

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
    """Return the change in rate, after − before, with Tango's 95 % interval and the exact McNemar test."""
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
    """Return the smallest difference that the exact test detects in n pairs with 80 % power, or None if none.

    `noise` is the share of pairs that flip in each direction regardless of the difference.
    """
    discordant, most_against = np.arange(n + 1), _critical_counts(n)

    def excess_power(difference: float) -> float:
        flips = min(2 * noise + difference, 1)
        probabilities = binom.pmf(discordant, n, flips)
        likely = probabilities > 1e-12
        return (
            float(probabilities[likely] @ binom.cdf(most_against[likely], discordant[likely], noise / flips)) - _POWER
        )

    largest = 1 - 2 * noise
    return float(brentq(excess_power, 1e-9, largest, xtol=1e-5)) if largest and excess_power(largest) > 0 else None


def tango_interval(counts: PairCounts, confidence: float = 0.95) -> tuple[float, float]:
    """Return the score interval for the first rate minus the second (Tango 1998)."""
    z = float(norm.ppf((1 + confidence) / 2))
    b, c = counts.only_first, counts.only_second
    return _tango_lower(b, c, counts.n, z), -_tango_lower(c, b, counts.n, z)


def holm(p_values: Sequence[float]) -> list[float]:
    return [float(p) for p in multipletests(p_values, method="holm")[1]]


def rate_interval(outcomes: Iterable[object], behaviours: Iterable[str]) -> tuple[float, float]:
    """Return a 95 % Clopper–Pearson interval for a rate.

    If behaviours have several rows, it uses the effective sample size and is widened to cover a cluster bootstrap,
    which on its own is too narrow for rare events.
    """
    values = np.array([bool(each) for each in outcomes], dtype=int)
    sums, sizes = _by_behaviour(values, behaviours)
    count, n = int(values.sum()), len(values)
    if len(sums) == n:
        return clopper_pearson(count, n)
    yes, no = np.array([count, n - count]) * _effective_share(values, sums, sizes)
    exact = beta.ppf(0.025, yes, no + 1) if yes else 0, beta.ppf(0.975, yes + 1, no) if no else 1
    return _widest(exact, _bootstrap(sums, sizes))


def compare_behaviours(before: Iterable[object], after: Iterable[object], behaviours: Iterable[str]) -> Comparison:
    """Like `compare`, but allow several rows per behaviour. The interval is widened as in `rate_interval`."""
    before, after = list(before), list(after)
    changes = np.array([bool(second) - bool(first) for first, second in zip(before, after, strict=True)])
    (sums, sizes), by_row = _by_behaviour(changes, behaviours), compare(before, after)
    if len(sums) == by_row.n:
        return by_row
    effective = PairCounts(*np.array(PairCounts.of(after, before)) * _effective_share(changes, sums, sizes))
    low, high = _widest(tango_interval(effective), _bootstrap(sums, sizes))
    return replace(by_row, ci_low=low, ci_high=high, p_exact=_sign_flip_p_value(sums))


def resampled_totals(groups: np.ndarray, resamples: int) -> np.ndarray:
    """Return the sum of the rows in each bootstrap resample. Equal rows are drawn together, to save memory."""
    distinct, counts = np.unique(groups, axis=0, return_counts=True)
    return np.asarray(np.random.default_rng(0).multinomial(len(groups), counts / len(groups), resamples) @ distinct)


@cache
def _critical_counts(n: int) -> np.ndarray:
    """For each number of discordant pairs, return how many may go the other way in a significant result."""
    return np.asarray(binom.ppf(SIGNIFICANCE / 2, np.arange(n + 1), 0.5) - 1)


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


def _by_behaviour(values: np.ndarray, behaviours: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
    _, groups = np.unique(list(behaviours), return_inverse=True)
    return np.bincount(groups, values).astype(int), np.bincount(groups)


def _effective_share(values: np.ndarray, sums: np.ndarray, sizes: np.ndarray) -> float:
    """Return the effective sample size divided by the number of rows (Korn and Graubard 1998)."""
    k, least = len(sums), len(sums) / len(values)
    if k < 2 or not values.var():
        return least
    between = k / (k - 1) * ((sums - values.mean() * sizes) ** 2).sum() * (t.ppf(0.975, k - 1) / norm.ppf(0.975)) ** 2
    return float(np.clip(len(values) * values.var() / between, least, 1)) if between else 1.0


def _bootstrap(sums: np.ndarray, sizes: np.ndarray) -> tuple[float, float]:
    """Return a 95 % percentile interval for the mean, from resampling whole behaviours."""
    totals = resampled_totals(np.stack([sums, sizes], axis=1), _RESAMPLES)
    low, high = np.quantile(totals[:, 0] / totals[:, 1], [0.025, 0.975])
    return low, high


def _sign_flip_p_value(sums: np.ndarray) -> float:
    """Return the p-value of the exact permutation test that flips the sign of each behaviour's change."""
    probabilities = np.ones(1)
    for size in np.abs(sums[sums != 0]):
        probabilities = (np.pad(probabilities, (0, size)) + np.pad(probabilities, (size, 0))) / 2
    return min(1.0, 2 * float(probabilities[: min(sums[sums > 0].sum(), -sums[sums < 0].sum()) + 1].sum()))


def _widest(*intervals: tuple[float, float]) -> tuple[float, float]:
    return float(min(low for low, _ in intervals)), float(max(high for _, high in intervals))
