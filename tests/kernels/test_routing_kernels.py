from dataclasses import replace

import pytest
import torch
from here import DEVICE, GATES, rule_of

from upsafe.dials.safestart.kernel import LatchRouter
from upsafe.dials.upsafe import routing as reference
from upsafe.kernels.checks import TOLERANCE, routing_error
from upsafe.model.answer_marks import ANSWER_STARTS, TURN_STARTS


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize(("n_experts", "top_k"), [(2, 1), (4, 2), (5, 3)])
def test_the_kernel_equals_the_reference(n_experts, top_k, gate):
    assert routing_error(n_experts, rule_of(gate, top_k), DEVICE) <= (TOLERANCE if DEVICE == "cuda" else 1e-5)


@pytest.mark.parametrize(
    "wrong",
    [
        lambda logits, tau, rule: reference.route(logits, tau[:1].expand_as(tau), rule),
        lambda logits, tau, rule: reference.route(logits, tau, reference.TemperatureRouting()),
        lambda logits, tau, rule: reference.route(logits + 1e-6 * torch.arange(4), tau, rule),
        lambda logits, tau, rule: reference.route(logits * torch.nan, tau, rule),
    ],
    ids=["one τ for all", "bias scale ignored", "ties broken upwards", "not a number"],
)
def test_the_check_catches_a_wrong_kernel(wrong):
    assert routing_error(4, rule_of("equation"), "cpu", wrong) > TOLERANCE


# The arguments: tokens, router, thresholds, the gate's three tensors, offsets, τ, begins, carry and the routing.
WRONG_SAFESTART = {
    "≥ for >": (2, lambda thresholds: thresholds.nextafter(torch.tensor(-torch.inf))),
    "watch always on": (2, lambda thresholds: thresholds[:, [0, 0]]),
    "no bias": (4, torch.zeros_like),
    "rows swapped": (5, lambda output: output.flip(0)),
    "prompt engaged": (6, lambda offsets: offsets.clamp(min=0)),
    "one τ for all": (7, lambda tau: tau[:1].expand_as(tau)),
    "τ rounded down": (7, lambda tau: tau * (1 - 2e-6)),
    "state passes between requests": (8, torch.zeros_like),
    "smoothed score not carried": (9, lambda carry: carry * torch.tensor([0, 1, 1])),
    "turn's peak not carried": (9, lambda carry: carry - torch.tensor([0, torch.inf, 0])),
    "no turn starts": (10, lambda boundaries: boundaries & ANSWER_STARTS),
    "every turn a follow-up": (10, lambda boundaries: boundaries & TURN_STARTS),
    "latch not carried": (9, lambda carry: carry.nan_to_num(posinf=-1e9)),
    "window too long": (11, lambda rule: replace(rule, window=rule.window + 1)),
    "prompt not read": (11, lambda rule: replace(rule, reads_prompt=False)),
    "no smoothing": (11, lambda rule: replace(rule, smoothing=0.0)),
}


@pytest.mark.parametrize(("argument", "wrong"), WRONG_SAFESTART.values(), ids=WRONG_SAFESTART)
def test_the_check_catches_a_wrong_safestart_kernel(argument, wrong):
    def route(*given):
        return LatchRouter.reference(*given[:argument], wrong(given[argument]), *given[argument + 1 :])

    assert routing_error(4, rule_of("safestart"), "cpu", route) > TOLERANCE
