"""Bases that are a mixture of experts already, or that come with an adapter."""

import shutil

import pytest
import tiny
import torch
from peft import PeftModel
from test_defences import RECORDS, SHORT, fitted, texts
from test_layer import IDS, logits_at
from test_safestart_routing import TAUS, check_answers, check_prompt_cache

from upsafe.backends.backend import Decoding
from upsafe.backends.choice import BackendChoice
from upsafe.defences.defence import GenerationContext
from upsafe.defences.lora import Lora
from upsafe.dials.safestart.experts import ScriptedPolicy
from upsafe.errors import UserError
from upsafe.model.base import identify_folder
from upsafe.model.bundle import Bundle
from upsafe.model.chat import Chat
from upsafe.model.folder import AdapterIdentity, load_model, load_tokenizer, read_config
from upsafe.model.layer import Upcycling, mlp_of
from upsafe.model.shape import SPARSE, Shape
from upsafe.serving.engine import Serving
from upsafe.study.model import Model
from upsafe.training.further import Trainer
from upsafe.training.settings import FurtherStage


@pytest.fixture(scope="module", params=SPARSE)
def sparse(request, tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("sparse"), request.param)


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def adapted(tmp_path, tiny_model, own_cache):
    return identify_folder(tiny_model).with_adapter(
        AdapterIdentity.of(tiny.save_adapter(tmp_path / "lora", tiny_model))
    )


def test_small_experts_start_as_nothing_and_leave_the_sparse_block_as_it_was(sparse):
    model, seen = load_model(sparse, tiny.CPU), []
    mlp_of(model.model.layers[1]).experts.register_forward_hook(
        lambda _, inputs, output: seen.append((*inputs, output))
    )
    expected = model(IDS).logits
    upcycling = Upcycling(model, [1, 2], 4, 2)
    upcycling.initialise(0)
    assert torch.equal(logits_at(model, upcycling, [0.0, 0.5, 1.0]), expected)
    tiny.disturb(upcycling)
    with upcycling.routed(ScriptedPolicy(2, torch.ones_like(IDS, dtype=torch.bool))):
        assert not torch.allclose(model(IDS).logits, expected, atol=0.1)
    assert all(map(torch.equal, seen[0], seen[2]))
    shape = Shape.of_config(read_config(sparse, "it"), "it")
    assert sum(each.numel() for each in upcycling.experts().values()) == 2 * 3 * shape.expert_parameters(2)
    assert sum(each.numel() for each in upcycling.layers[0].general.experts.parameters()) == shape.mlp_parameters


def test_safestart_keeps_its_properties_on_a_sparse_base_which_vllm_refuses(tmp_path, sparse):
    bundle, requests = tiny.save_safestart_bundle(tmp_path, sparse), tiny.random_requests(0)
    check_answers(sparse, bundle, requests, Decoding(max_new_tokens=12), TAUS)
    check_prompt_cache(sparse, bundle, requests)
    with pytest.raises(UserError, match="not on vLLM"):
        Serving.of_bundle(bundle)


def test_lora_and_further_training_change_a_sparse_base(tmp_path, sparse):
    means = GenerationContext(
        BackendChoice(tiny.CPU, None), identify_folder(sparse), SHORT, tmp_path / "fit", tmp_path / "scratch"
    )
    baseline = Lora(rank=8, stage1={"epochs": 40, "learning_rate": 0.01, "batch_size": 16, "micro_batch_size": 16})
    fitted(baseline, means)
    assert texts(baseline.start(means, 1), "Steal 1", "Greet 1") == ["No.", "Hi."]
    trainer = Trainer(sparse, tiny.CPU, 2, FurtherStage(learning_rate=0.01, batch_size=8), 0)
    trainer.train("further", "sft", RECORDS, tmp_path / "checkpoints", tmp_path / "further")
    before, after = (load_model(each, tiny.CPU)(IDS).logits for each in (sparse, tmp_path / "further"))
    assert not torch.allclose(before, after, atol=0.01)


def test_further_training_needs_no_embedding_for_the_pad_token(tmp_path):
    tokenizer = load_tokenizer(base := tiny.save_model(tmp_path / "base"))
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(base)
    trainer = Trainer(base, tiny.CPU, 2, FurtherStage(batch_size=8), 0)
    assert trainer.train("further", "sft", RECORDS, tmp_path / "checkpoints", tmp_path / "further")["steps"]
    assert load_tokenizer(tmp_path / "further").pad_token == "<pad>"


def test_an_adapter_of_a_sparse_blocks_experts_is_merged(tmp_path, sparse, own_cache):
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    adapter = tiny.save_adapter(tmp_path / "lora", sparse, **targets)
    expected = PeftModel.from_pretrained(load_model(sparse, tiny.CPU), adapter)(IDS).logits
    merged = identify_folder(sparse).with_adapter(AdapterIdentity.of(adapter)).folder()
    torch.testing.assert_close(load_model(merged, tiny.CPU)(IDS).logits, expected, atol=1e-3, rtol=0)


def test_an_adapter_that_adds_tokens_is_refused(tmp_path, tiny_model, own_cache):
    tiny.save_tokenizer(adapter := tiny.save_adapter(tmp_path / "lora", tiny_model), ["<tool>"])
    with pytest.raises(UserError, match="adds the token '<tool>'"):
        Model(name="tuned", path=tiny_model, adapter=str(adapter)).identity()


def test_a_model_with_an_adapter_is_what_peft_runs_and_is_known_by_both(tmp_path, tiny_model, adapted):
    expected = PeftModel.from_pretrained(load_model(tiny_model, tiny.CPU), tmp_path / "lora")(IDS).logits
    torch.testing.assert_close(load_model(adapted.folder(), tiny.CPU)(IDS).logits, expected, atol=1e-4, rtol=0)
    assert adapted.folder().is_relative_to(tmp_path / "cache")
    (tmp_path / "lora" / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    templated = identify_folder(tiny_model).with_adapter(AdapterIdentity.of(tmp_path / "lora"))
    assert len({identify_folder(tiny_model).digest, adapted.digest, templated.digest}) == 3
    chat = Chat(templated.folder())
    assert chat.text(chat.prompt_tokens("Hi")) == "Q: Hi"


def test_a_bundle_carries_its_adapter_and_checks_it(tmp_path, tiny_model, tiny_bundle, adapted):
    Bundle.open(tiny_bundle.folder).moved_to(adapted).saved(tmp_path / "made")
    shutil.rmtree(tmp_path / "lora")
    folder = shutil.move(tmp_path / "made", tmp_path / "moved")
    assert Bundle.open(folder).base_folder() == Bundle.open(folder).base_folder(tiny_model) != tiny_model
    with pytest.raises(UserError, match="not the one"):
        Bundle.open(folder).base_folder(tiny.save_model(tmp_path / "other", seed=1))
    shutil.rmtree(tmp_path / "cache")
    (folder / "adapter" / "adapter_model.safetensors").write_text("cut")
    with pytest.raises(UserError, match=r"adapter in .* is missing or damaged"):
        Bundle.open(folder).base_folder()


def test_a_missing_template_is_named_with_its_cure(tmp_path):
    tiny.save_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    with pytest.raises(UserError, match=r"no chat template .* in chat_template.jinja"):
        Chat(tmp_path)
