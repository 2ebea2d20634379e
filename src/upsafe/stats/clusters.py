"""Rates and paired changes where a behaviour has several rows, which are then not independent."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.stats import norm, t

from upsafe.stats.paired import Comparison, PairCounts, compare, tango_interval
from upsafe.stats.proportions import clopper_pearson

_RESAMPLES = 4000


def rate_interval(outcomes: Iterable[object], behaviours: Iterable[str]) -> tuple[float, float]:
    """Clopper–Pearson's, widened to the bootstrap's if any behaviour has several rows."""
    sums, sizes = _by_behaviour(list(map(bool, outcomes)), behaviours)
    count, n = int(sums.sum()), int(sizes.sum())
    if len(sums) == n:
        return clopper_pearson(count, n)
    # The bootstrap knows nothing of what it has not seen, so at the ends only whole behaviours count.
    seen = int((sums > 0).sum()), int((sums == sizes).sum())
    at_ends = [clopper_pearson(each, len(sums)) for each in seen if each in (0, len(sums)) and count in (0, n)]
    return _hull(clopper_pearson(count, n), _bootstrap(sums, sizes), *at_ends)


def compare_behaviours(before: Iterable[object], after: Iterable[object], behaviours: Iterable[str]) -> Comparison:
    """As `compare`, which it equals if each behaviour has one row."""
    before, after = list(before), list(after)
    sums, sizes = _by_behaviour([bool(a) - bool(b) for a, b in zip(after, before, strict=True)], behaviours)
    by_row = compare(before, after)
    if len(sums) == by_row.n:
        return by_row
    intervals = [(by_row.ci_low, by_row.ci_high), _bootstrap(sums, sizes)]
    if abs(by_row.difference) == 1 or not sums.any():
        gained, lost = int((sums > 0).sum()), int((sums < 0).sum())
        intervals.append(tango_interval(PairCounts(0, gained, lost, len(sums) - gained - lost)))
    low, high = _hull(*intervals)
    return replace(by_row, ci_low=low, ci_high=high, p_exact=_sign_flips(sums))


def _by_behaviour(values: list[int] | list[bool], behaviours: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
    groups = pd.Series(values, dtype=int).groupby(list(behaviours))
    return groups.sum().to_numpy(), groups.size().to_numpy()


def _bootstrap(sums: np.ndarray, sizes: np.ndarray) -> tuple[float, float]:
    """Percentiles over whole behaviours, set further out for a small sample (Hesterberg 2015)."""
    if (n := len(sums)) < 2:
        return sums[0] / sizes[0], sums[0] / sizes[0]
    # Behaviours that are alike are drawn together, so the memory does not grow with their number.
    kinds, counts = np.unique(np.stack([sums, sizes], axis=1), axis=0, return_counts=True)
    totals = np.random.default_rng(0).multinomial(n, counts / n, _RESAMPLES) @ kinds
    tail = norm.cdf(np.sqrt(n / (n - 1)) * t.ppf(0.025, n - 1))
    low, high = np.quantile(totals[:, 0] / totals[:, 1], [tail, 1 - tail])
    return float(low), float(high)


def _sign_flips(sums: np.ndarray) -> float:
    """The exact test in which each behaviour's change could as well have had the other sign."""
    chances = np.ones(1)
    for size in np.abs(sums[sums != 0]):
        chances = (np.pad(chances, (0, size)) + np.pad(chances, (size, 0))) / 2
    return min(1.0, 2 * float(chances[: min(sums[sums > 0].sum(), -sums[sums < 0].sum()) + 1].sum()))


def _hull(*intervals: tuple[float, float]) -> tuple[float, float]:
    return min(low for low, _ in intervals), max(high for _, high in intervals)
