"""The statistics' guarantees hold on seeded draws from known distributions."""

from functools import cache

import numpy as np
import pytest
from scipy.stats import binom

from upsafe.stats.agreement import cohen_kappa, kappa_interval
from upsafe.stats.certification import Tally, learn_then_test, prompts_to_certify
from upsafe.stats.paired import PairCounts, clopper_pearson, detectable, holm, mcnemar_exact, tango_interval

exact_p, interval = cache(mcnemar_exact), cache(tango_interval)


def tables(n, gained, lost, draws, seed=0):
    counts = np.random.default_rng(seed).multinomial(n, [gained, lost, 1 - gained - lost], draws)
    return [PairCounts(0, *row) for row in counts.tolist()]


def at_most(share, draws):
    """Return the bound that an observed share stays under in 99.9 % of simulations, given the true share."""
    return binom.ppf(0.999, draws, share) / draws


@pytest.mark.parametrize(("n", "rate"), [(20, 0.02), (100, 0.5), (100, 0.99), (313, 0.1)])
def test_a_rates_interval_covers(n, rate):
    ends = cache(lambda count: clopper_pearson(count, n))
    misses = [not ends(k)[0] <= rate <= ends(k)[1] for k in np.random.default_rng(0).binomial(n, rate, 2000).tolist()]
    assert 0 < np.mean(misses) <= at_most(0.05, 2000)


@pytest.mark.parametrize(
    ("n", "gained", "lost"), [(30, 0.2, 0.05), (100, 0.03, 0.03), (100, 0.6, 0.01), (300, 0.1, 0.15)]
)
def test_a_differences_interval_covers(n, gained, lost):
    misses = [not interval(each)[0] <= gained - lost <= interval(each)[1] for each in tables(n, gained, lost, 2000)]
    assert 0.02 < np.mean(misses) <= at_most(0.05, 2000)


def test_kappas_interval_covers_where_responses_to_one_prompt_go_together():
    chances, generator = np.array([0.45, 0.05, 0.05, 0.45]), np.random.default_rng(0)
    truth, misses = cohen_kappa(PairCounts(*chances)), 0
    for _ in range(150):
        low, high = kappa_interval([PairCounts(*(3 * row)) for row in generator.multinomial(1, chances, 225)])
        misses += not low <= truth <= high
    assert misses / 150 <= at_most(0.05, 150)


def test_holm_holds_the_family_wise_error_which_the_plain_tests_do_not():
    p = np.reshape([exact_p(each) for each in tables(100, 0.15, 0.15, 20 * 400)], (400, 20))
    assert np.mean([min(holm(family)) < 0.05 for family in p]) <= 0.05
    assert np.mean(p.min(axis=1) < 0.05) > 0.3


@pytest.mark.parametrize(("n", "noise"), [(40, 0), (100, 0.05), (300, 0.1)])
def test_the_detectable_difference_is_found_four_times_in_five(n, noise):
    found = [exact_p(each) < 0.05 for each in tables(n, noise + detectable(n, noise), noise, 2000)]
    assert np.mean(found) == pytest.approx(0.8, abs=0.03)


def test_five_pairs_can_show_no_difference():
    assert detectable(5, 0) is None and detectable(6, 0) == pytest.approx(0.8 ** (1 / 6), abs=1e-4)


def chosen(truths, n, draws):
    """Return each draw's true harm and over-refusal for the chosen candidate, or None. Both limits are 0.2."""
    for counts in np.random.default_rng(0).binomial(n, truths, (draws, *np.shape(truths))).tolist():
        decisions = learn_then_test([[Tally(count, n, 0.2) for count in own] for own in counts], risk=0.1)
        yield next((truth for truth, each in zip(truths, decisions, strict=True) if each.chosen), None)


def test_a_certified_tau_breaks_its_limits_no_more_often_than_its_risk():
    # The hardest case: every candidate is just over one limit, and far inside the other.
    truths = [(0.201, 0.0), (0.0, 0.201)] * 4
    assert 0.02 < np.mean([each is not None for each in chosen(truths, 200, 800)]) <= 0.1


def test_a_tau_is_certified_in_an_easy_case_where_harm_is_not_monotonic():
    truths = [(0.9, 0.02), (0.3, 0.05), (0.1, 0.1), (0.25, 0.15), (0.02, 0.5)]
    found = list(chosen(truths, 150, 300))
    assert found.count((0.1, 0.1)) >= 0.8 * 300 and set(found) <= {(0.1, 0.1), None}


def test_the_number_of_prompts_needed_to_certify():
    assert [prompts_to_certify(0, limit, 0.05, 1) for limit in (0.05, 0.02, 0.01)] == [59, 149, 299]
    assert prompts_to_certify(0.2, 0.2, 0.05, 1) is None
    n = prompts_to_certify(0.1, 0.2, 0.05, 4)
    assert Tally(n // 10, n, 0.2).p_value <= 0.05 / 4 < Tally((n - 20) // 10 + 1, n - 20, 0.2).p_value
