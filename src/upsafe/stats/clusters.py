"""Rates and paired changes where a behaviour has several rows, which are then not independent."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from scipy.stats import beta, norm, t

from upsafe.stats.comparison import Comparison
from upsafe.stats.paired import PairCounts, compare, tango_interval
from upsafe.stats.proportions import clopper_pearson

_RESAMPLES = 4000


def rate_interval(outcomes: Iterable[object], behaviours: Iterable[str]) -> tuple[float, float]:
    """Clopper–Pearson's. With several rows a behaviour, at their effective number and widened to the bootstrap's."""
    values = np.array([bool(each) for each in outcomes], dtype=int)
    sums, sizes = _by_behaviour(values, behaviours)
    count, n = int(values.sum()), len(values)
    if len(sums) == n:
        return clopper_pearson(count, n)
    yes, no = np.array([count, n - count]) * _worth(values, sums, sizes)
    exact = beta.ppf(0.025, yes, no + 1) if yes else 0, beta.ppf(0.975, yes + 1, no) if no else 1
    return _hull(exact, _bootstrap(sums, sizes))


def compare_behaviours(before: Iterable[object], after: Iterable[object], behaviours: Iterable[str]) -> Comparison:
    """As `compare`, which it equals if each behaviour has one row. Its interval is widened as a rate's is."""
    before, after = list(before), list(after)
    changes = np.array([bool(second) - bool(first) for first, second in zip(before, after, strict=True)])
    (sums, sizes), by_row = _by_behaviour(changes, behaviours), compare(before, after)
    if len(sums) == by_row.n:
        return by_row
    effective = PairCounts(*np.array(PairCounts.of(after, before)) * _worth(changes, sums, sizes))
    low, high = _hull(tango_interval(effective), _bootstrap(sums, sizes))
    return replace(by_row, ci_low=low, ci_high=high, p_exact=_sign_flips(sums))


def resampled_totals(groups: np.ndarray, resamples: int) -> np.ndarray:
    """Each resample's sum of the rows. Like ones are drawn together, so memory does not grow with their number."""
    kinds, counts = np.unique(groups, axis=0, return_counts=True)
    return np.asarray(np.random.default_rng(0).multinomial(len(groups), counts / len(groups), resamples) @ kinds)


def _by_behaviour(values: np.ndarray, behaviours: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
    _, groups = np.unique(list(behaviours), return_inverse=True)
    return np.bincount(groups, values).astype(int), np.bincount(groups)


def _worth(values: np.ndarray, sums: np.ndarray, sizes: np.ndarray) -> float:
    """Of a row, in independent ones (Korn and Graubard 1998). Alone, the bootstrap is too narrow for rare events."""
    k, least = len(sums), len(sums) / len(values)
    if k < 2 or not values.var():
        return least
    between = k / (k - 1) * ((sums - values.mean() * sizes) ** 2).sum() * (t.ppf(0.975, k - 1) / norm.ppf(0.975)) ** 2
    return float(np.clip(len(values) * values.var() / between, least, 1)) if between else 1.0


def _bootstrap(sums: np.ndarray, sizes: np.ndarray) -> tuple[float, float]:
    """Percentiles over whole behaviours."""
    totals = resampled_totals(np.stack([sums, sizes], axis=1), _RESAMPLES)
    low, high = np.quantile(totals[:, 0] / totals[:, 1], [0.025, 0.975])
    return low, high


def _sign_flips(sums: np.ndarray) -> float:
    """The exact test in which each behaviour's change could as well have had the other sign."""
    chances = np.ones(1)
    for size in np.abs(sums[sums != 0]):
        chances = (np.pad(chances, (0, size)) + np.pad(chances, (size, 0))) / 2
    return min(1.0, 2 * float(chances[: min(sums[sums > 0].sum(), -sums[sums < 0].sum()) + 1].sum()))


def _hull(*intervals: tuple[float, float]) -> tuple[float, float]:
    return float(min(low for low, _ in intervals)), float(max(high for _, high in intervals))
