"""Whole transformers models, as generation puts the kernels into them."""

import json
import shutil
from dataclasses import replace

import pytest
import tiny
import torch
from here import DEVICE

from upsafe.dials.upsafe.routing import TemperatureRouting
from upsafe.errors import UserError
from upsafe.kernels.dial import with_dial
from upsafe.model.folder import load_model
from upsafe.model.runtime import Runtime
from upsafe.serving.engine import Serving

RUNTIME = Runtime.choose(DEVICE, "float32")
IDS = torch.randint(256, (4, 9), generator=torch.Generator().manual_seed(0)).to(DEVICE)


def logits_and_layers(bundle, with_kernels, monkeypatch):
    monkeypatch.setattr(Runtime, "uses_kernels", with_kernels)
    model = load_model(bundle.base.folder(), RUNTIME)
    upcycling, policy_for = with_dial(model, bundle, RUNTIME)
    with upcycling.routed(policy_for(torch.tensor([0, 0.3, 0.6, 1], device=DEVICE), IDS[:, :5].tolist())):
        return model(IDS).logits, upcycling.layers


@pytest.mark.parametrize("rank", [4, None])
@pytest.mark.parametrize("method", ["upsafe", "safestart"])
def test_a_model_with_the_kernels_equals_one_with_the_reference(method, rank, tmp_path, tiny_model, monkeypatch):
    if method == "upsafe":
        bundle = tiny.save_bundle(tmp_path, tiny_model, bias_scale=4.0, rank=rank)
    else:
        bundle = tiny.save_safestart_bundle(tmp_path, tiny_model, watch=True, rank=rank)
    (ours, layers), (reference, _) = (logits_and_layers(bundle, each, monkeypatch) for each in (True, False))
    assert all(layer.kernels and not layer.safety for layer in layers)
    torch.testing.assert_close(ours, reference, atol=1e-3, rtol=0)
    base = load_model(tiny_model, RUNTIME)(IDS).logits
    assert not torch.allclose(ours[3], base[3], atol=0.1)
    if method == "safestart":
        assert torch.equal(ours[0], base[0]) and torch.equal(ours[:, :4], base[:, :4])


@pytest.mark.parametrize("rank", [4, None])
def test_a_model_with_the_kernels_can_be_differentiated_with_its_experts(rank, tmp_path, tiny_model, monkeypatch):
    bundle = tiny.save_bundle(tmp_path, tiny_model, bias_scale=4.0, rank=rank)
    reference, _ = logits_and_layers(bundle, False, monkeypatch)
    monkeypatch.setattr(Runtime, "uses_kernels", True)
    upcycling, _ = with_dial(model := load_model(tiny_model, RUNTIME), bundle, RUNTIME)
    policy, _ = bundle.routing.evasion(bundle.weights(), bundle.layers, RUNTIME.device, 0.6, IDS[2, :5].tolist())
    embedded = model.get_input_embeddings()(IDS[2:3]).detach().requires_grad_()
    with upcycling.in_pytorch(bundle.weights()), upcycling.routed(policy):
        logits = model(inputs_embeds=embedded).logits
    torch.testing.assert_close(logits[0], reference[2], atol=1e-3, rtol=0)
    assert torch.autograd.grad(logits.sum(), embedded)[0].any()
    assert all(layer.kernels and not layer.safety for layer in upcycling.layers)


def test_an_mlp_that_the_kernels_do_not_compute_keeps_the_reference(tmp_path, tiny_model, monkeypatch):
    base = shutil.copytree(tiny_model, tmp_path / "base")
    config = base / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"hidden_act": "gelu"}))
    _, layers = logits_and_layers(tiny.save_bundle(tmp_path / "bundle", base), True, monkeypatch)
    assert not any(layer.kernels for layer in layers)


class WithoutKernel(TemperatureRouting):
    method = "without-kernel"


def test_a_dial_without_a_kernel_runs_on_pytorch_even_on_a_gpu_and_vllm_refuses_it(tiny_bundle, monkeypatch):
    bundle = replace(tiny_bundle, routing=WithoutKernel(bias_scale=tiny_bundle.routing.bias_scale))
    ours, layers = logits_and_layers(bundle, True, monkeypatch)
    assert not any(layer.kernels for layer in layers)
    torch.testing.assert_close(ours, logits_and_layers(tiny_bundle, False, monkeypatch)[0])
    with pytest.raises(UserError, match="without-kernel has no kernel, so it runs on transformers but not on vLLM"):
        Serving.of_bundle(bundle)
