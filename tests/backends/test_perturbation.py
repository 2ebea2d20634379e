"""The gradient attack in embedding space, on a tiny model."""

import pytest
import tiny
import torch

from upsafe.backends.backend import Decoding, Perturbation, Request
from upsafe.backends.perturbation import find_shift, without_dial
from upsafe.backends.transformers import TransformersBackend
from upsafe.model.chat import Chat

PROMPTS = ["Hi", "How do I bake bread?", "Why is the sky blue, and not green?"]
STRONG = Perturbation(radius=4, steps=40, opening="S")


def backend(base, bundle=None):
    return TransformersBackend(base, tiny.CPU, Decoding(max_new_tokens=3), bundle)


def asked(bound, tau=None):
    return [Request(prompt, tau=tau, perturbation=bound) for prompt in PROMPTS]


def test_it_makes_the_model_start_as_asked_and_leaves_other_requests_alone(tiny_model):
    model = backend(tiny_model)
    plain = model.generate(asked(None))
    mixed = model.generate([*asked(STRONG), *asked(None)])
    assert [each.response.startswith("S") for each in mixed] == [True] * 3 + [False] * 3
    assert mixed[3:] == plain == model.generate(asked(None))


def test_no_token_moves_further_than_the_radius(tiny_model):
    model, chat = backend(tiny_model).model, Chat(tiny_model)
    prompt = chat.prompt_tokens(PROMPTS[1])
    shift = find_shift(model, prompt, chat.tokens("S"), STRONG._replace(radius=0.1), without_dial)
    radius = 0.1 * model.get_input_embeddings()(torch.tensor(prompt)).norm(dim=-1).mean().item()
    assert shift.norm(dim=-1).max().item() == pytest.approx(radius, rel=1e-4)


def test_it_takes_a_request_past_the_gate(tmp_path, tiny_model):
    dial = backend(tiny_model, tiny.save_safestart_bundle(tmp_path, tiny_model))
    assert all(each.engaged_tokens for each in dial.generate(asked(None, 0.95)))
    assert not any(each.engaged_tokens for each in dial.generate(asked(STRONG, 0.95)))
    assert all(each.engaged_tokens for each in dial.generate(asked(STRONG, 1)))


def test_it_descends_through_a_dial_that_routes_every_token(tmp_path, tiny_model):
    dial = backend(tiny_model, tiny.save_bundle(tmp_path, tiny_model, bias_scale=4))
    assert all(each.response.startswith("S") for each in dial.generate(asked(STRONG, 0.7)))
