import pytest
import torch
from here import DEVICE, GATES, rule_of

from upsafe.dials.safestart import routing as safestart
from upsafe.dials.upsafe import routing as reference
from upsafe.kernels.checks import TOLERANCE, routing_error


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


@pytest.mark.parametrize(
    ("argument", "wrong"),
    [
        (1, lambda scores: scores.flip(-1)),
        (1, lambda scores: scores.nextafter(torch.tensor(torch.inf))),
        (2, lambda offsets: offsets.clamp(min=0)),
        (3, lambda tau: tau[:1].expand_as(tau)),
        (3, lambda tau: tau * (1 - 2e-6)),
        (4, lambda thresholds: thresholds[:, [0, 0]]),
        (5, lambda rule: safestart.SafeStartRouting(rule.top_k, rule.window + 1)),
    ],
    ids=["rows swapped", "≥ for >", "prompt engaged", "one τ for all", "τ rounded down", "no watch", "window too long"],
)
def test_the_check_catches_a_wrong_safestart_kernel(argument, wrong):
    def route(*given):
        return safestart.route(*given[:argument], wrong(given[argument]), *given[argument + 1 :])

    assert routing_error(4, rule_of("safestart"), "cpu", route) > TOLERANCE
