"""Measures of agreement between two raters. Each is None where it is undefined."""

from collections.abc import Sequence

import numpy as np

from upsafe.stats.paired import PairCounts, resampled_totals

_RESAMPLES = 2000


def observed_agreement(counts: PairCounts) -> float | None:
    return (counts.both + counts.neither) / counts.n if counts.n else None


def cohen_kappa(counts: PairCounts) -> float | None:
    if not counts.n:
        return None
    first, second = _rates(counts)
    return _beyond_chance(counts, first * second + (1 - first) * (1 - second))


def kappa_interval(groups: Sequence[PairCounts]) -> tuple[float | None, float | None]:
    """Return a 95 % bootstrap interval for κ. It resamples whole groups, such as all responses to one prompt."""
    if not groups:
        return None, None
    tables = resampled_totals(np.array(groups), _RESAMPLES)
    kappas = [kappa for table in tables.tolist() if (kappa := cohen_kappa(PairCounts(*table))) is not None]
    return (float(np.quantile(kappas, 0.025)), float(np.quantile(kappas, 0.975))) if kappas else (None, None)


def gwet_ac1(counts: PairCounts) -> float | None:
    """Return Gwet's AC1, which unlike κ does not collapse when nearly every item has the same label."""
    if not counts.n:
        return None
    prevalence = sum(_rates(counts)) / 2
    return _beyond_chance(counts, 2 * prevalence * (1 - prevalence))


def f1(counts: PairCounts) -> float | None:
    positives = 2 * counts.both + counts.only_first + counts.only_second
    return 2 * counts.both / positives if positives else None


def _rates(counts: PairCounts) -> tuple[float, float]:
    return (counts.both + counts.only_first) / counts.n, (counts.both + counts.only_second) / counts.n


def _beyond_chance(counts: PairCounts, chance: float) -> float | None:
    return ((counts.both + counts.neither) / counts.n - chance) / (1 - chance) if chance < 1 else None
