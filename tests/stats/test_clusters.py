import numpy as np
import pytest
from scipy.stats import permutation_test

from upsafe.stats.paired import clopper_pearson, compare, compare_behaviours, rate_interval

BEHAVIOURS = np.repeat(np.arange(25), 4).astype(str)


def draw(random, rate):
    """Draw 100 outcomes, four for each behaviour, which mostly agree within a behaviour."""
    return random.random(100) < np.repeat(random.beta(rate / 2, (1 - rate) / 2, 25), 4)


def test_one_row_per_behaviour_gives_the_unclustered_results():
    before, after = np.random.default_rng(0).random((2, 40)) < 0.4
    assert compare_behaviours(before, after, map(str, range(40))) == compare(before, after)
    assert rate_interval(after, map(str, range(40))) == clopper_pearson(after.sum(), 40)


def test_the_p_value_is_the_exact_permutation_test_over_behaviours():
    random = np.random.default_rng(1)
    before, after = draw(random, 0.3)[:44], draw(random, 0.7)[:44]
    sums = (after.astype(int) - before).reshape(11, 4).sum(1)
    expected = permutation_test([sums], np.sum, permutation_type="samples", n_resamples=np.inf).pvalue
    assert compare_behaviours(before, after, BEHAVIOURS[:44]).p_exact == pytest.approx(expected)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_intervals_cover_where_those_by_row_do_not(rate):
    random, hits = np.random.default_rng(2), []
    for _ in range(200):
        before, after = draw(random, rate), draw(random, rate + 0.2)
        change, by_row = compare_behaviours(before, after, BEHAVIOURS), compare(before, after)
        low, high = rate_interval(before, BEHAVIOURS)
        hits.append(
            [low <= rate <= high, change.ci_low <= 0.2 <= change.ci_high, by_row.ci_low <= 0.2 <= by_row.ci_high]
        )
    of_rate, of_change, by_row = np.mean(hits, axis=0)
    assert min(of_rate, of_change) > 0.92 > 0.85 > by_row


def test_with_no_event_only_the_behaviours_count():
    nothing = [False] * 100
    assert rate_interval(nothing, BEHAVIOURS) == pytest.approx(clopper_pearson(0, 25))
    assert compare_behaviours(nothing, nothing, BEHAVIOURS).ci_high == pytest.approx(
        compare(nothing[:25], nothing[:25]).ci_high
    )
