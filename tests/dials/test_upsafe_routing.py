import math

import pytest
import torch

from upsafe.dials.upsafe import routing
from upsafe.dials.upsafe.routing import TemperatureRouting


def weights(logits, tau, **rule):
    chosen = routing.route(torch.tensor([logits], dtype=torch.float32), torch.tensor([tau]), TemperatureRouting(**rule))
    return chosen.dense(len(logits))[0].tolist()


def test_the_temperature_is_a_half_in_the_middle_and_delta_at_both_ends():
    taus = torch.tensor([0, 0.25, 0.5, 0.75, 1])
    quarter = math.sqrt(1.5) - 1
    assert routing.temperature(taus, 1e-9).tolist() == pytest.approx([1e-9, quarter, 0.5, quarter, 1e-9], rel=1e-5)


def test_the_bias_is_shared_among_the_safety_experts():
    assert routing.bias(torch.tensor([0.8]), 4, 2.0)[0].tolist() == pytest.approx([-0.6, 0.2, 0.2, 0.2])


def test_the_whole_formula_by_hand():
    # At τ = 0.75 and C = 3 the bias is (−0.75, 0.25, 0.25, 0.25), so the scores are (0.25, 0.45, −0.75, 0.15).
    # Experts 1 and 0 lead, 0.2 apart, and T = √1.5 − 1 = 0.224745: 1 / (1 + e^0.889898) = 0.291131.
    assert weights([1.0, 0.2, -1.0, -0.1], 0.75, bias_scale=3) == pytest.approx([0.291131, 0.708869, 0, 0], abs=1e-5)


def test_the_released_gate_by_hand():
    # The sigmoids are 1 and 0 and T = 0.5, so the general expert has 1 / (1 + e^−2).
    saturated = [30.0, -30.0, -30.0, -30.0]
    assert weights(saturated, 0.5, gate="released") == pytest.approx([0.880797, 0.119203, 0, 0], abs=1e-5)
    assert weights(saturated, 0.5) == pytest.approx([1, 0, 0, 0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_both_ends_pick_one_expert_in_any_precision(dtype):
    logits = torch.tensor([[0.0, 0.5, 0.0, 0.0]] * 2, dtype=dtype)
    chosen = routing.route(logits, torch.tensor([0.0, 1.0], dtype=dtype), TemperatureRouting())
    assert chosen.dense(4).tolist() == [[1, 0, 0, 0], [0, 1, 0, 0]]


def test_on_a_tie_the_lower_experts_win():
    assert weights([0.0] * 4, 0.5) == [0.5, 0.5, 0, 0]


@pytest.mark.parametrize("seed", range(5))
def test_the_rule_equals_softmax_then_top_k_then_renormalising(seed):
    generator = torch.Generator().manual_seed(seed)
    logits, tau = torch.randn(200, 5, generator=generator), 0.1 + 0.8 * torch.rand(200, 1, generator=generator)
    biases = torch.cat([(0.5 - tau) * 2, ((tau - 0.5) * 2 / 4).repeat(1, 4)], dim=1)
    shares = ((logits + biases).double() / (1.5 ** (1 - (2 * tau - 1).abs()) - 1)).softmax(-1)
    kept = shares * (shares >= shares.topk(3).values[:, -1:])
    chosen = routing.route(logits, tau[:, 0], TemperatureRouting(top_k=3, bias_scale=2))
    torch.testing.assert_close(chosen.dense(5), (kept / kept.sum(-1, keepdim=True)).float(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("gate", ["equation", "released"])
def test_the_automatic_bias_scale_lets_the_ends_overturn_the_share_asked_for(gate):
    logits = 3 * torch.randn(1000, 4, generator=torch.Generator().manual_seed(0))
    rule = TemperatureRouting(gate=gate, bias_scale=routing.bias_scale_for(logits, gate, 0.9))
    low, high = (routing.route(logits, torch.full((1000,), tau), rule).safety_share() for tau in (0.0, 1.0))
    assert ((low == 0) & (high == 1)).float().mean().item() == pytest.approx(0.9, abs=0.005)
