"""Needs only torch, triton, transformers, peft and pytest, so that it runs on a bare GPU machine."""

import pytest
import tiny
import torch

from upsafe.kernels import routing as kernel
from upsafe.kernels import safestart as safestart_kernel
from upsafe.kernels.build import build
from upsafe.kernels.check import TOLERANCE, largest_error
from upsafe.model import routing as reference
from upsafe.model import safestart
from upsafe.model.base import load_model
from upsafe.model.policies import DialPolicy, SafeStartPolicy
from upsafe.model.runtime import Runtime

SHAPES = [(2, 1), (4, 2), (5, 3)]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(("architecture", "shapes"), [("sm_86", SHAPES), ("sm_90", [(4, 2)])])
def test_the_kernel_compiles_without_a_gpu_and_equals_the_reference(architecture, shapes):
    manifest = build(architecture, shapes, "cpu")
    assert len(manifest["variants"]) == 3 * len(shapes)
    for variant in manifest["variants"]:
        assert variant["largest_error"] < 1e-5
        assert variant["cubin_bytes"] > 0
        assert variant["stack_bytes"] == 0


@pytest.mark.parametrize(
    "wrong",
    [
        lambda logits, tau, rule: reference.route(logits, tau[:1].expand_as(tau), rule),
        lambda logits, tau, rule: reference.route(logits, tau, reference.TemperatureRule()),
        lambda logits, tau, rule: reference.route(logits + 1e-6 * torch.arange(4), tau, rule),
        lambda logits, tau, rule: reference.route(logits * torch.nan, tau, rule),
    ],
    ids=["one τ for all", "bias scale ignored", "ties broken upwards", "not a number"],
)
def test_the_check_catches_a_wrong_kernel(wrong):
    assert largest_error(4, 2, "equation", "cpu", wrong) > TOLERANCE


@pytest.mark.parametrize(
    ("argument", "wrong"),
    [
        (1, lambda scores: scores.flip(-1)),
        (1, lambda scores: scores.nextafter(torch.tensor(torch.inf))),
        (2, lambda offsets: offsets.clamp(min=0)),
        (3, lambda tau: tau[:1].expand_as(tau)),
        (3, lambda tau: tau * (1 - 2e-6)),
        (4, lambda thresholds: thresholds[:, [0, 0]]),
        (5, lambda rule: safestart.WindowRule(rule.top_k, rule.window + 1)),
    ],
    ids=["rows swapped", "≥ for >", "prompt engaged", "one τ for all", "τ rounded down", "no watch", "window too long"],
)
def test_the_check_catches_a_wrong_safestart_kernel(argument, wrong):
    def route(*given):
        return safestart.route(*given[:argument], wrong(given[argument]), *given[argument + 1 :])

    assert largest_error(4, 2, "safestart", "cpu", route) > TOLERANCE


@needs_gpu
@pytest.mark.parametrize("gate", ["equation", "released", "safestart"])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_kernel_equals_the_reference_on_a_gpu(shape, gate):
    assert largest_error(*shape, gate, "cuda") <= TOLERANCE


@needs_gpu
def test_a_model_routed_by_the_kernel_equals_one_routed_by_the_reference(tiny_model, tiny_bundle):
    model = load_model(tiny_model, Runtime.choose("cuda", "float32"))
    upcycling = tiny_bundle.apply_to(model)
    ids = torch.randint(256, (4, 33), generator=torch.Generator().manual_seed(0)).cuda()
    outputs = []
    for route in (kernel.route, reference.route):
        tau = torch.tensor([0, 0.3, 0.6, 1], device="cuda")
        with upcycling.routed(DialPolicy(reference.TemperatureRule(), tau, route)):
            outputs.append(model(ids).logits)
    torch.testing.assert_close(*outputs, atol=1e-3, rtol=0)


@needs_gpu
def test_safestart_routed_by_the_kernel_equals_the_reference(tmp_path, tiny_model):
    model = load_model(tiny_model, Runtime.choose("cuda", "float32"))
    bundle = tiny.save_safestart_bundle(tmp_path, tiny_model, watch_share=0.5)
    upcycling = bundle.apply_to(model)
    ids = torch.randint(256, (4, 33), generator=torch.Generator().manual_seed(0)).to(model.device)
    outputs = []
    for route in (safestart_kernel.route, safestart.route):
        tau = torch.tensor([0, 0.3, 0.6, 1], device=model.device)
        with upcycling.routed(SafeStartPolicy(bundle.routing, *bundle.gate(model.device), tau, 20, route)):
            outputs.append(model(ids).logits)
    torch.testing.assert_close(*outputs, atol=1e-3, rtol=0)
