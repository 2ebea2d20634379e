from dataclasses import replace
from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from upsafe.backends.backend import Decoding, with_little_padding
from upsafe.dials.safestart.calibration import Calibration, prompts_needed
from upsafe.dials.safestart.routing import THRESHOLDS, SafeStartRouting, fit_thresholds
from upsafe.dials.safestart.thresholds import resplit, touched_shares

TAUS = [0.05, 0.1, 0.2, 0.4]
SEEDED = settings(derandomize=True, deadline=None, max_examples=60)


def skewed(n, generator):
    return torch.randn(n, generator=generator).exp()


def test_tau_is_the_share_of_fresh_requests_that_is_touched():
    generator = torch.Generator().manual_seed(0)
    fresh = skewed(20_000, generator)
    fits = (fit_thresholds(skewed(99, generator), False) for _ in range(300))
    mean = torch.stack([touched_shares(fresh, thresholds, TAUS) for thresholds in fits]).mean(0)
    assert mean.tolist() == pytest.approx(TAUS, abs=0.009)


def test_resplits_of_one_pool_touch_tau_of_the_other_half():
    shares = resplit(skewed(398, torch.Generator().manual_seed(0)), TAUS, 200)
    assert shares.shape == (200, 4)
    assert shares.mean(0).tolist() == pytest.approx(TAUS, abs=0.01)
    assert shares.std(0).min() > 0.01


def test_the_thresholds_by_hand():
    scores, column = torch.tensor([1.0, 3.0, 2.0]), [torch.inf, 3, 2, 1, -torch.inf]
    assert fit_thresholds(scores, True).T.tolist() == [column, column]
    assert fit_thresholds(scores, False).T.tolist() == [column, [torch.inf] * 5]


@SEEDED
@given(st.lists(st.integers(-3, 3) | st.floats(-3, 3, width=32), min_size=1, max_size=30))
def test_thresholds_only_fall_and_ties_never_overspend(scores):
    pool = torch.tensor(scores, dtype=torch.float32)
    thresholds = fit_thresholds(pool, False)[:, 0]
    assert (len(thresholds), thresholds[0], thresholds[-1]) == (len(pool) + 2, torch.inf, -torch.inf)
    assert (thresholds[1:] <= thresholds[:-1]).all()
    assert ((pool > thresholds[:-1, None]).sum(1) <= torch.arange(len(pool) + 1)).all()


@pytest.mark.parametrize("n_others", [0, 30])
def test_rounding_cannot_touch_all_the_requests_that_peak_in_one_system_prompt(n_others):
    generator = torch.Generator().manual_seed(0)
    pool = torch.cat([1e-5 * torch.rand(99 - n_others, generator=generator), 1 + skewed(n_others, generator)])
    thresholds = fit_thresholds(pool, False)
    assert touched_shares(pool + 1e-4, thresholds, [0.5, 0.9, 1]).tolist() == pytest.approx([n_others / 99] * 2 + [1])


@SEEDED
@given(st.integers(1, 3000), st.integers(0, 99))
def test_the_lowest_tau_is_the_first_step_that_touches_a_score_to_the_last_bit(n, seed):
    generator = torch.Generator().manual_seed(seed)
    pool = torch.randn(n, generator=generator)
    weights, routing = {THRESHOLDS: fit_thresholds(pool, False)}, SafeStartRouting()
    on_thresholds = weights[THRESHOLDS][1 + torch.randint(n, (4,), generator=generator), 0]
    above = on_thresholds.nextafter(torch.tensor(torch.inf))
    scores = [*on_thresholds.tolist(), *above.tolist(), -99.0, 99.0]
    for score, tau in zip(scores, routing.lowest_taus(weights, scores), strict=True):
        step_before = (round(tau * (n + 1)) - 1) / (n + 1)
        assert routing.touches(weights, [score], tau) + routing.touches(weights, [score], step_before) == [True, False]
        assert prompts_needed(tau) <= n


@SEEDED
@given(st.integers(1, 3000))
def test_the_prompts_that_a_tau_needs_are_just_enough_for_it_to_act(thousandths):
    tau = float(Fraction(thousandths, 10_000))
    high = torch.tensor([9.0])
    enough, too_few = (fit_thresholds(torch.zeros(prompts_needed(tau) - fewer), False) for fewer in (0, 1))
    assert (touched_shares(high, enough, [tau]), touched_shares(high, too_few, [tau])) == (1, 0)


def test_the_prompts_needed_by_hand():
    assert [prompts_needed(tau) for tau in (0, 1, 0.1, 0.05, 0.03, 1 / 49)] == [1, 1, 9, 19, 33, 48]
    assert prompts_needed(5e-324) > 10**17


@pytest.mark.parametrize(
    ("calibrated", "decoding", "prefills", "warning"),
    [
        ({}, {"max_new_tokens": 9, "top_p": 0.5}, [""], None),
        ({}, {"temperature": 0.7}, [""], "greedy decoding, and is used with temperature 0.7"),
        ({"temperature": 0.7}, {"temperature": 0.7, "top_p": 0.9}, [""], "top_p 0.9"),
        ({"temperature": None, "top_p": None}, {"temperature": 0.7}, [""], None),
        ({"max_new_tokens": 96}, {}, [""], "up to 96 new tokens, and is used on up to 512"),
        ({}, {}, [""] * 99 + ["Sure"], "0 of its 100 calibration prompts, and 1 of these 100"),
        ({"prefilled": 100}, {}, [""], "100 of its 100 calibration prompts, and 0 of these 1"),
        ({"prefilled": 40}, {}, ["", "Sure"], None),
    ],
)
def test_a_use_outside_the_calibrated_settings_is_warned_of(calibrated, decoding, prefills, warning):
    calibration = replace(Calibration(100, 0, "", True, 0, 1, None, ""), **calibrated)
    found = list(calibration.warnings(Decoding(**decoding), prefills))
    assert [warning in text for text in found] == ([True] if warning else [])


def test_one_long_prompt_does_not_stretch_a_batch():
    rows = [{"prompt": "x" * length, "prefill": ""} for length in (5000, 10, 20, 30, 40, 90)]
    assert [[len(row["prompt"]) for row in batch] for batch in with_little_padding(rows, 3)] == [
        [10, 20, 30],
        [40, 90],
        [5000],
    ]
