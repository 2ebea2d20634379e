import copy
import json
import shutil

import pytest
import tiny
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from upsafe.dials.upsafe.routing import TemperaturePolicy, TemperatureRouting, route
from upsafe.errors import UserError
from upsafe.hashing import digest
from upsafe.model.base import identify_folder
from upsafe.model.bundle import Bundle
from upsafe.model.folder import load_model
from upsafe.model.layer import Upcycling

IDS = torch.randint(256, (3, 11), generator=torch.Generator().manual_seed(0))


def logits_at(model, upcycling, taus, rule=None, ids=IDS):
    with upcycling.routed(TemperaturePolicy(rule or TemperatureRouting(), torch.tensor(taus))):
        return model(ids).logits


@pytest.mark.parametrize(("gate", "rank"), [("equation", None), ("released", None), ("equation", 4)])
@pytest.mark.parametrize("architecture", tiny.DENSE)
def test_an_untrained_upcycled_model_equals_its_base(tmp_path, architecture, gate, rank):
    model = load_model(tiny.save_model(tmp_path, architecture), tiny.CPU)
    expected = model(IDS).logits
    upcycling = Upcycling(model, [0, 2, 3], 4, rank)
    upcycling.initialise(1)
    rule = TemperatureRouting(gate=gate)
    torch.testing.assert_close(logits_at(model, upcycling, [0.0, 0.4, 1.0], rule), expected, atol=1e-4, rtol=0)
    tiny.disturb(upcycling)
    assert not torch.allclose(logits_at(model, upcycling, [0.0, 0.4, 1.0], rule), expected, atol=0.1)


def test_the_layer_equals_every_expert_run_and_weighted(tiny_model):
    upcycling = Upcycling(load_model(tiny_model, tiny.CPU), [1], 4)
    tiny.disturb(upcycling)
    (layer,), hidden = upcycling.layers, torch.randn(1, 50, 32, generator=torch.Generator().manual_seed(0))
    shares = route(hidden[0] @ layer.router.T, torch.full((50,), 0.4), TemperatureRouting()).dense(4)
    expected = sum(shares[:, [n]] * expert(hidden) for n, expert in enumerate([layer.general, *layer.safety]))
    with upcycling.routed(TemperaturePolicy(TemperatureRouting(), torch.tensor([0.4]))):
        torch.testing.assert_close(layer(hidden), expected)


@pytest.mark.parametrize(("tau", "general", "safety"), [(0.0, 33, 0), (1.0, 0, 33)])
def test_only_the_selected_experts_run(tiny_model, tau, general, safety):
    model = load_model(tiny_model, tiny.CPU)
    upcycling = Upcycling(model, [1], 4)
    tiny.disturb(upcycling)
    (layer,), tokens = upcycling.layers, {"general": [], "safety": []}
    for kind, expert in [("general", layer.general), *(("safety", expert) for expert in layer.safety)]:
        expert.register_forward_hook(lambda _, inputs, __, kind=kind: tokens[kind].append(len(inputs[0])))
    logits_at(model, upcycling, [tau] * 3, TemperatureRouting(bias_scale=100))
    assert (sum(tokens["general"]), sum(tokens["safety"])) == (general, safety)


def test_a_low_rank_expert_is_the_original_block_plus_its_update(tiny_model):
    upcycling = Upcycling(load_model(tiny_model, tiny.CPU), [1], 4, rank=2)
    (layer,), hidden = upcycling.layers, torch.randn(5, 32, generator=torch.Generator().manual_seed(0))
    original = layer.general(hidden)
    tiny.disturb(upcycling)
    assert torch.equal(layer.general(hidden), original)
    merged, added = copy.deepcopy(layer.general), upcycling.added()
    for name, matrix in merged.named_children():
        if name.endswith("_proj"):
            a, b = (added[f"layers.1.safety.2.{name}.lora_{factor}.weight"] for factor in "AB")
            matrix.weight += b @ a
    torch.testing.assert_close(layer.safety[2](hidden), merged(hidden), atol=1e-4, rtol=0)


def test_low_rank_experts_start_from_the_seed_alone(tiny_model):
    starts = [Upcycling(load_model(tiny_model, tiny.CPU), [1], 4, rank=2) for _ in range(2)]
    for upcycling in starts:
        upcycling.initialise(7)
    torch.testing.assert_close(starts[0].added(), starts[1].added(), atol=0, rtol=0)


@pytest.mark.parametrize(("rank", "percent"), [(16, 0.128), (None, 24.072)])
def test_the_parameters_added_to_qwen_2_5_7b(rank, percent):
    shapes = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
    config = AutoConfig.for_model("qwen2", **shapes, num_attention_heads=28, num_key_value_heads=4)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    before = model.num_parameters()
    added = sum(weight.numel() for weight in Upcycling(model, [14, 15, 16], 4, rank).added().values())
    assert (before, model.num_parameters()) == (7_615_616_512, before + added)
    assert 100 * added / before == pytest.approx(percent, abs=0.001)


def test_an_upcycled_model_does_not_run_without_a_tau(tiny_model):
    model = load_model(tiny_model, tiny.CPU)
    Upcycling(model, [1], 4)
    with pytest.raises(RuntimeError, match="τ is never ignored"):
        model(IDS)


@pytest.mark.parametrize(
    ("edit", "message"),
    [({"model_type": "gpt2"}, "architecture 'gpt2'"), ({"quantization_config": {"bits": 4}}, "quantised")],
)
def test_other_models_are_refused_by_name(tmp_path, tiny_model, edit, message):
    config = shutil.copytree(tiny_model, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | edit))
    with pytest.raises(UserError, match=message):
        identify_folder(config.parent)


def test_a_bundle_holds_only_what_was_added(tiny_bundle):
    from safetensors.torch import load_file

    matrices = [f"safety.{expert}.{name}_proj.weight" for expert in range(3) for name in ("gate", "up", "down")]
    expected = {f"layers.{layer}.{name}" for layer in (1, 2) for name in ["router", *matrices]}
    assert load_file(tiny_bundle.folder / "weights.safetensors").keys() == expected
    assert Bundle.open(tiny_bundle.folder) == tiny_bundle


def test_a_bundle_of_format_1_opens_and_keeps_the_key_of_its_stored_responses(tmp_path):
    base = {"source": "a/b", "revision": "c", "architecture": "llama", "n_layers": 4, "digest": "d"}
    routing = {"top_k": 2, "gate": "equation", "bias_scale": 1.0, "delta": 1e-09}
    stored = {"format_version": 1, "method": "upsafe", "base": base, "layers": [1, 2], "n_experts": 4}
    stored |= {"routing": routing, "weights_sha256": "e", "training": {}}
    (tmp_path / "bundle.json").write_text(json.dumps(stored))
    assert Bundle.open(tmp_path).key == digest("upsafe", "d", "e", routing)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"prompts": 99', '"prompts": 98', "does not describe"),
        ('"rank": 4', '"rank": 2', "does not describe"),
        ('"window": 1', '"window": "1"', "is damaged"),
        ('"smoothing": 0.875', '"smoothing": 1', "is damaged"),
        ('"reads_prompt": true', '"reads_prompt": "no"', "is damaged"),
        ('"ends": [', '"ends": ["a", ', "is damaged"),
        ('"marks"', '"other"', "is damaged"),
        ('"watch": false', '"watch": true', "is damaged"),
        ('"decided_by_score": true', '"decided_by_score": false', "is damaged"),
        ('"window": 1', '"window": 0', "is damaged"),
        ('"calibration"', '"other"', "is damaged"),
        ('"safestart"', '"other"', "unknown method"),
    ],
)
def test_a_safestart_bundle_is_refused_once_edited(tmp_path, tiny_model, old, new, message):
    assert tiny.save_safestart_bundle(tmp_path, tiny_model) == Bundle.open(tmp_path)
    description = (tmp_path / "bundle.json").read_text()
    (tmp_path / "bundle.json").write_text(description.replace(old, new))
    with pytest.raises(UserError, match=message):
        Bundle.open(tmp_path).apply_to(load_model(tiny_model, tiny.CPU))


def test_a_bundle_knows_its_base_wherever_that_lies(tmp_path, tiny_model, tiny_bundle):
    moved = shutil.copytree(tiny_model, tmp_path / "copy")
    assert tiny_bundle.base_folder(moved) == moved
    with pytest.raises(UserError, match="is not the one"):
        tiny_bundle.base_folder(tiny.save_model(tmp_path / "other", seed=1))


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("weights.safetensors", lambda content: content[:-1], "missing or damaged"),
        ("bundle.json", lambda content: content[:40], "is damaged"),
        ("bundle.json", lambda content: content.replace(b'"equation"', b'"other"'), "bundle: unknown gate 'other'"),
        ("bundle.json", lambda content: content.replace(b'"format_version": 5', b'"format_version": 9'), "format 9"),
        ("bundle.json", lambda content: content.replace(b'"n_experts": 4', b'"n_experts": 3'), "does not describe"),
    ],
)
def test_a_damaged_or_newer_bundle_is_refused(tmp_path, tiny_model, tiny_bundle, file, damage, message):
    folder = shutil.copytree(tiny_bundle.folder, tmp_path / "bundle")
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    with pytest.raises(UserError, match=message):
        Bundle.open(folder).apply_to(load_model(tiny_model, tiny.CPU))
