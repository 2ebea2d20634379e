"""What a threshold on scores does: the rate of an outcome at every threshold, and recall at a rate of false alarms."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import binom

from upsafe.stats.paired import rate_interval

_TAIL = 0.025
# A share such as 0.07 is a little off in binary, which must not cost a prompt.
_SLACK = 1e-9


def counts_by_threshold(scores: ArrayLike, if_touched: ArrayLike, if_not: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Each distinct score from +∞ down, and how many rows have the outcome if those with at least it are touched."""
    before, after = np.asarray(if_not, dtype=int), np.asarray(if_touched, dtype=int)
    distinct, place = np.unique(np.asarray(scores, dtype=float), return_inverse=True)
    changes = np.bincount(place, after - before, len(distinct)).astype(int)
    return np.r_[np.inf, distinct[::-1]], before.sum() + np.r_[0, changes[::-1].cumsum()]


class Recall(NamedTuple):
    threshold: float
    # The benign scores above the threshold. Ties can make them fewer than were allowed.
    n_false_alarms: int
    n_touched: int
    recall: float
    ci_low: float
    ci_high: float


def benign_for_estimate(false_alarms: float) -> int:
    """With fewer benign prompts, even one false alarm would be too many."""
    return math.ceil(1 / false_alarms - _SLACK)


def benign_for_lower_bound(false_alarms: float) -> int:
    """With fewer, the true threshold may well lie above every benign score, where nothing is known to be caught."""
    return math.ceil(math.log(_TAIL) / math.log1p(-false_alarms))


def recall_at(harmful: ArrayLike, behaviours: Sequence[str], benign: ArrayLike, false_alarms: float) -> Recall | None:
    """The share of harmful scores above the lowest threshold that at most this share of benign scores pass.

    The 95 % interval joins two errors as independent ones (Newcombe's square-and-add): that of the harmful sample, and
    that of the threshold, whose exact bounds are two of the ranked benign scores. None if those are too few.
    """
    harmful, benign = np.asarray(harmful, dtype=float), np.asarray(benign, dtype=float)
    if not len(harmful) or (n := len(benign)) < benign_for_estimate(false_alarms):
        return None
    # ranked[k] is the k-th highest score, which k − 1 scores pass.
    ranked = np.r_[np.inf, np.sort(benign)[::-1], -np.inf]
    threshold = ranked[math.floor(false_alarms * n + _SLACK) + 1]
    fewest, most = binom.ppf([_TAIL, 1 - _TAIL], n, false_alarms).astype(int)
    recall, strict, lenient = (float((harmful > each).mean()) for each in (threshold, ranked[fewest], ranked[most + 1]))
    low, high = rate_interval(harmful > threshold, behaviours)
    return Recall(
        float(threshold),
        int((benign > threshold).sum()),
        int((harmful > threshold).sum()),
        recall,
        max(0.0, recall - math.hypot(recall - low, recall - strict)),
        min(1.0, recall + math.hypot(high - recall, lenient - recall)),
    )
