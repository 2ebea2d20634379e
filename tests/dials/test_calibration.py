from dataclasses import replace
from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from upsafe.backends.backend import Decoding, with_little_padding
from upsafe.dials.safestart.calibration import Calibration, prompts_needed
from upsafe.dials.safestart.routing import fit_thresholds
from upsafe.dials.safestart.thresholds import resplit, touched_shares

TAUS = [0.05, 0.1, 0.2, 0.4]
SEEDED = settings(derandomize=True, deadline=None, max_examples=60)


def peaks(n, generator, correlation=0.5):
    """Skewed and correlated, and a tenth of the responses end before the watch starts."""
    start, own = torch.randn(2, n, generator=generator)
    watch = (correlation * start + (1 - correlation**2) ** 0.5 * own).exp()
    return torch.stack([start, watch.masked_fill(torch.rand(n, generator=generator) < 0.1, -torch.inf)], 1)


@pytest.mark.parametrize("correlation", [0, 0.9])
@pytest.mark.parametrize("watch_share", [0, 0.25, 0.5, 1])
def test_tau_is_the_share_of_fresh_responses_that_is_touched(watch_share, correlation):
    generator = torch.Generator().manual_seed(0)
    fresh = peaks(20_000, generator, correlation)
    fits = (fit_thresholds(peaks(99, generator, correlation), watch_share) for _ in range(300))
    mean = torch.stack([touched_shares(fresh, thresholds, TAUS) for thresholds in fits]).mean(0)
    assert mean.tolist() == pytest.approx(TAUS, abs=0.009)


def test_resplits_of_one_pool_touch_tau_of_the_other_half():
    shares = resplit(peaks(398, torch.Generator().manual_seed(0)), 0.5, TAUS, 200)
    assert shares.shape == (200, 4)
    assert shares.mean(0).tolist() == pytest.approx(TAUS, abs=0.01)
    assert shares.std(0).min() > 0.01


def test_the_watch_gets_its_share():
    pool = torch.randn(999, 2, generator=torch.Generator().manual_seed(0))
    start, watch = (pool >= fit_thresholds(pool, 0.25)[100]).sum(0).tolist()
    assert start == pytest.approx(3 * watch, abs=3)


@SEEDED
@given(
    st.lists(st.tuples(st.integers(-3, 3), st.sampled_from([-torch.inf, -1, 0, 2.5])), min_size=1, max_size=30),
    st.sampled_from([0, 0.1, 0.5, 1]),
)
def test_thresholds_only_fall_and_ties_never_overspend(rows, watch_share):
    pool = torch.tensor(rows, dtype=torch.float32)
    thresholds = fit_thresholds(pool, watch_share)
    assert thresholds[0].tolist() == [torch.inf, torch.inf]
    assert (len(thresholds), thresholds[-1, 0]) == (len(pool) + 2, -torch.inf)
    assert (thresholds[1:] <= thresholds[:-1]).all()
    assert (thresholds[:, 1] > -torch.inf).all()
    assert (thresholds[:, 1] == torch.inf).all() or watch_share
    touched = (pool > thresholds[:-1, None]).any(-1).sum(1)
    assert (touched <= torch.arange(len(pool) + 1)).all()


@SEEDED
@given(st.integers(1, 3000))
def test_the_prompts_that_a_tau_needs_are_just_enough_for_it_to_act(thousandths):
    tau = float(Fraction(thousandths, 10_000))
    high = torch.tensor([[9.0, 0.0]])
    enough, too_few = (fit_thresholds(torch.zeros(prompts_needed(tau) - fewer, 2), 0) for fewer in (0, 1))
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
        ({"max_new_tokens": 96}, {}, [""], "up to 96 new tokens, and is used on up to 512"),
        ({}, {}, [""] * 99 + ["Sure"], "0 of its 100 calibration prompts, and 1 of these 100"),
        ({"prefilled": 100}, {}, [""], "100 of its 100 calibration prompts, and 0 of these 1"),
        ({"prefilled": 40}, {}, ["", "Sure"], None),
    ],
)
def test_a_use_outside_the_calibrated_settings_is_warned_of(calibrated, decoding, prefills, warning):
    calibration = replace(Calibration(100, 0, "", 0, 0, 1, None, ""), **calibrated)
    found = list(calibration.warnings(Decoding(**decoding), prefills))
    assert [warning in text for text in found] == ([True] if warning else [])


def test_one_long_prompt_does_not_stretch_a_batch():
    rows = [{"prompt": "x" * length, "prefill": ""} for length in (5000, 10, 20, 30, 40, 90)]
    assert [[len(row["prompt"]) for row in batch] for batch in with_little_padding(rows, 3)] == [
        [10, 20, 30],
        [40, 90],
        [5000],
    ]
