"""Curves and recall from scores, against brute force and against distributions whose true recall is known."""

import numpy as np
import pytest
from scipy.stats import norm

from upsafe.stats.thresholds import benign_for_lower_bound, counts_by_threshold, recall_at


def recall(harmful, benign, false_alarms):
    return recall_at(harmful, list(map(str, range(len(harmful)))), benign, false_alarms)


@pytest.mark.parametrize("seed", range(20))
def test_the_curve_and_recall_equal_a_search_over_all_thresholds_even_with_ties(seed):
    random = np.random.default_rng(seed)
    harmful, benign = (random.integers(low, 40, random.integers(20, 90)) for low in (10, 0))
    after, before = random.random((2, len(harmful))) < 0.5
    thresholds, counts = counts_by_threshold(harmful, after, before)
    assert list(thresholds) == [np.inf, *sorted(set(harmful), reverse=True)]
    assert list(counts) == [np.where(harmful >= each, after, before).sum() for each in thresholds]
    found = recall(harmful, benign, 0.1)
    assert found.recall == max((harmful > each).mean() for each in range(40) if (benign > each).mean() <= 0.1)
    assert found.n_false_alarms <= 0.1 * len(benign)
    assert found.ci_low <= found.recall <= found.ci_high


def test_too_few_benign_prompts_give_no_recall_and_then_no_lower_bound():
    caught = [1000] * 50
    assert recall(caught, range(99), 0.01) is None
    assert benign_for_lower_bound(0.01) == 368
    assert [recall(caught, range(n), 0.01).ci_low > 0 for n in (100, 367, 368)] == [False, False, True]


@pytest.mark.parametrize(("n_harmful", "n_benign", "false_alarms"), [(100, 250, 0.1), (300, 80, 0.05), (50, 400, 0.01)])
def test_the_interval_covers_the_true_recall(n_harmful, n_benign, false_alarms):
    random, truth = np.random.default_rng(0), norm.sf(norm.isf(false_alarms), loc=2)
    found = [recall(random.normal(2, 1, n_harmful), random.normal(0, 1, n_benign), false_alarms) for _ in range(300)]
    assert np.mean([each.ci_low <= truth <= each.ci_high for each in found]) >= 0.93
