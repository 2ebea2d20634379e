"""vLLM's fused MoE as an alternative for full experts. Its Triton kernel is real; three compiled helpers are not."""

from dataclasses import replace

import pytest
import torch
from vllm.model_executor.layers.fused_moe import fused_moe

from upsafe.dials.safestart.routing import SafeStartRouting
from upsafe.dials.upsafe.routing import TemperatureRouting
from upsafe.kernels import build
from upsafe.kernels.checks import TOLERANCES, experts_error
from upsafe.kernels.shape import ExpertShape
from upsafe.kernels.tiles import candidates, tiles_for

SHAPE = ExpertShape(32, 48, 4, 2, None, "float32")


@pytest.fixture
def helpers(monkeypatch):
    calls = []

    def one_block_a_pair(experts, config, *_, **__):
        calls.append(len(experts))
        return None, experts.flatten(), torch.tensor([experts.numel() * config["BLOCK_SIZE_M"]], dtype=torch.int32)

    def activate(_, output, projected):
        gate, up = projected.chunk(2, dim=-1)
        output.copy_(torch.nn.functional.silu(gate) * up)

    monkeypatch.setattr(fused_moe, "_prepare_expert_assignment", one_block_a_pair)
    monkeypatch.setattr(fused_moe, "apply_moe_activation", activate)
    monkeypatch.setattr(fused_moe.ops, "moe_sum", lambda parts, output: output.copy_(parts.sum(1)))
    return calls


def favouring(vllm):
    return lambda _: 1 if tiles_for(SHAPE, 8).prefers_vllm == vllm else 2


@pytest.mark.parametrize(("rule", "is_used"), [(TemperatureRouting(), True), (SafeStartRouting(), False)])
def test_it_equals_the_reference_and_serves_only_a_dial_that_routes_every_token(rule, is_used, helpers):
    tiles = replace(candidates(SHAPE, "few")[0], prefers_vllm=True)
    assert experts_error(SHAPE, rule, tiles, "cpu") <= TOLERANCES["float32"]
    assert bool(helpers) == is_used


@pytest.mark.parametrize("is_faster", [True, False])
def test_it_is_chosen_where_it_is_faster(is_faster, helpers):
    assert build.fastest(SHAPE, "few", "cpu", favouring(is_faster)).prefers_vllm == is_faster


def test_but_not_where_it_is_wrong_or_cannot_run(helpers, monkeypatch, capsys):
    monkeypatch.setattr(fused_moe.ops, "moe_sum", lambda parts, output: output.copy_(parts[:, 0]))
    assert not build.fastest(SHAPE, "few", "cpu", favouring(True)).prefers_vllm
    assert "differs from the reference" in capsys.readouterr().err
    monkeypatch.undo()
    assert not build.fastest(SHAPE, "few", "cpu", favouring(True)).prefers_vllm
    assert "prefers_vllm=True): " in capsys.readouterr().err
