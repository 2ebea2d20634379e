"""Needs only torch, triton, transformers and pytest, so that it runs on a bare GPU machine."""

import pytest
import torch

from upsafe.kernels import routing as kernel
from upsafe.kernels.build import build
from upsafe.kernels.check import TOLERANCE, largest_error
from upsafe.model import routing as reference
from upsafe.model.base import load_model
from upsafe.model.policies import DialPolicy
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


@needs_gpu
@pytest.mark.parametrize("gate", ["equation", "released"])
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
