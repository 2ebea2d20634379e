"""Gemma 3 and Phi-3, as tiny models with their real configs and chat templates."""

import json

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from test_safestart_routing import TAUS, check_answers
from transformers import AutoConfig, AutoModelForCausalLM

from upsafe import api
from upsafe.backends.backend import Decoding
from upsafe.errors import UserError
from upsafe.model.base import identify_folder
from upsafe.model.chat import Chat
from upsafe.model.folder import context_length, load_model, read_config
from upsafe.model.shape import Shape
from upsafe.serving.templates import for_template

SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 6, "initializer_range": 0.2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": None, "bos_token_id": None}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


def save(folder, name, public_data):
    real = json.loads((public_data / "configs-ome" / f"{name}.json").read_text())
    words = ["<|user|>", "<|assistant|>", "<|end|>"] if name == "phi3" else ["<start_of_turn>", "<end_of_turn>"]
    template = (public_data / "templates-trl" / f"{name.partition('_')[0]}.jinja").read_text()
    tokenizer = tiny.save_tokenizer(folder, words, template)
    small = SMALL | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    if name == "phi3":
        real["rope_scaling"] |= {key: real["rope_scaling"][key][:4] for key in ("long_factor", "short_factor")}
    else:
        small |= {"head_dim": 8, "sliding_window": 8}
    if name == "gemma3":
        real["vision_config"] |= VISION
        small = {"text_config": real["text_config"] | small, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    config = AutoConfig.for_model(**real | small)
    (model := AutoModelForCausalLM.from_config(config, dtype=torch.float32)).save_pretrained(folder)
    return model.eval()


@pytest.fixture(scope="module", params=["gemma3_text", "gemma3", "phi3"])
def saved(request, tmp_path_factory, public_data):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, save(folder, request.param, public_data)


@pytest.fixture(scope="module")
def bundle(saved, tmp_path_factory):
    return tiny.save_safestart_bundle(tmp_path_factory.mktemp("dial"), saved[0])


def test_the_language_model_is_loaded_whole(saved):
    folder, original = saved
    ids = torch.arange(20)[None]
    torch.testing.assert_close(load_model(folder, tiny.CPU)(ids).logits, original(ids).logits)
    assert identify_folder(folder).shape().layers == 6


def test_gemma_with_vision_loads_under_either_naming_of_its_weights(tmp_path, public_data):
    original, ids = save(tmp_path, "gemma3", public_data), torch.arange(20)[None]
    assert any(name.startswith("language_model.model.") for name in load_file(tmp_path / "model.safetensors"))
    weights = {name: each.clone() for name, each in original.state_dict().items()}
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    torch.testing.assert_close(load_model(tmp_path, tiny.CPU)(ids).logits, original(ids).logits)


def test_safestart_keeps_its_properties_and_streams_what_it_generates(saved, bundle):
    requests = tiny.random_requests(0)
    assert Chat(saved[0]).answer_marks.header
    check_answers(saved[0], bundle, requests, Decoding(max_new_tokens=12), TAUS)
    dial = api.load(bundle.folder, dtype="float32")
    for tau in (0, 1):
        assert (
            "".join(dial.stream("Hi", tau, max_new_tokens=12))
            == dial.generate(["Hi"], tau, max_new_tokens=12)[0].response
        )


def test_vllm_refuses_them_with_the_reason(bundle):
    with pytest.raises(UserError, match=r"(GELU|fuses).*--engine transformers"):
        api.vllm_arguments(bundle.folder)


def test_no_message_of_a_conversation_with_tools_is_dropped(saved):
    chat, call = Chat(saved[0]), {"function": {"name": "look", "arguments": {"at": "sky"}}}
    texts = {"developer": "Be brief.", "user": "Weather?", "assistant": None, "tool": "Rain."}
    messages = [{"role": role, "content": text} for role, text in texts.items()]
    messages[2]["tool_calls"] = [call]
    messages += [{"role": "tool", "content": "Wind."}, {"role": "user", "content": "So?"}]
    text = chat.render(
        for_template(chat.template, messages, [{"function": {"name": "look", "description": "Peek"}}])[0]
    )
    assert all(each in text for each in ("Be brief.", "Peek", "Weather?", '"sky"', "Rain.", "Wind.", "So?"))


@pytest.mark.parametrize(
    ("name", "billions", "context"), [("gemma3_text", 1.0, 32768), ("gemma3", 27.0, 131072), ("phi3", 3.8, 4096)]
)
def test_the_real_configs_give_the_published_sizes(tmp_path, public_data, name, billions, context):
    (tmp_path / "config.json").write_text((public_data / "configs-ome" / f"{name}.json").read_text())
    assert round(Shape.of_config(read_config(tmp_path, name), name).parameters / 1e9, 1) == billions
    assert context_length(AutoConfig.from_pretrained(tmp_path).get_text_config()) == context
