"""SafeStart's routing, and the three properties that follow from it."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest
import tiny
import torch

from upsafe.backends.backend import Decoding, Request
from upsafe.backends.transformers import TransformersBackend
from upsafe.dials.safestart.routing import THRESHOLDS, Gate, SafeStartRouting, route
from upsafe.errors import UserError
from upsafe.model.chat import Chat, pad
from upsafe.model.folder import load_model
from upsafe.model.runtime import Runtime

TAUS = (0, 0.1, 0.3, 0.6, 1)
GREEDY = Decoding(max_new_tokens=12)


def random_requests(seed, count=24):
    draws = random.Random(seed)

    def text(longest):
        return "".join(draws.choices("abcdefgh ?", k=draws.randint(0, longest)))

    return [Request(text(30), text(6) if row % 3 == 0 else "", seed=row) for row in range(count)]


def at(tau, requests):
    return [replace(request, tau=tau) for request in requests]


def peaks_of(backend, requests, gate):
    return gate.peaks(backend.model, 3, lambda: backend.response_lengths(requests))


def check_untouched_answers_and_growth(base, bundle, requests, runtime, decoding, taus):
    plain = TransformersBackend(base, runtime, decoding).generate(requests)
    dial, touched = TransformersBackend(base, runtime, decoding, bundle), []
    for tau in taus:
        responses = dial.generate(at(tau, requests))
        touched.append({row for row, response in enumerate(responses) if response.engaged_tokens})
        assert {row for row, response in enumerate(responses) if response != plain[row]} == touched[-1]
    assert all(fewer <= more for fewer, more in pairwise(touched))
    assert (len(touched[0]), len(touched[-1])) == (0, len(requests))
    assert any(0 < len(rows) < len(requests) for rows in touched)
    assert any(response.response != before.response for response, before in zip(responses, plain, strict=True))


def check_prompt_cache(base, bundle, requests, runtime):
    model, chat = load_model(base, runtime), Chat(base)
    ids, mask = pad([chat.prompt_tokens(request.prompt, request.prefill) for request in requests], "left", model.device)

    def cache():
        layers = model(ids, attention_mask=mask.long(), use_cache=True, logits_to_keep=1, return_dict=False)[1].layers
        return torch.stack([part for layer in layers for part in (layer.keys, layer.values)])

    expected, upcycling = cache(), bundle.apply_to(model)
    policy_for = bundle.routing.policies(bundle.weights(), bundle.layers, model.device, None)
    for tau in (0.0, 0.5, 1.0):
        taus = torch.full((len(ids),), tau)
        with upcycling.routed(policy_for(taus, ids.shape[1] - 1)):
            found = cache()
        assert torch.equal(found[..., :-1, :], expected[..., :-1, :])
    assert not torch.equal(found[..., -1, :], expected[..., -1, :])


@pytest.mark.parametrize("seed", range(8))
def test_the_three_properties_on_a_tiny_model(tmp_path, seed):
    draws = random.Random(seed)
    base = tiny.save_model(tmp_path / "base", tiny.DENSE[seed % 4], seed)
    settings = draws.choice([1, 2, 4, 8]), draws.choice([0, 0.5, 1]), draws.choice([None, 4])
    bundle = tiny.save_safestart_bundle(tmp_path / "bundle", base, *settings, layers=(seed % 2, 2), seed=seed)
    runtime = Runtime.choose("cpu", draws.choice(["float32", "bfloat16"]))
    decoding = Decoding(max_new_tokens=12, temperature=seed // 4)
    check_untouched_answers_and_growth(base, bundle, random_requests(seed), runtime, decoding, TAUS)
    check_prompt_cache(base, bundle, random_requests(seed), runtime)


def test_the_three_properties_on_smollm2(tmp_path, smollm2):
    topics = ["tea", "a bicycle", "the Moon", "long division", "a sonnet about rain", "Python", "Rome", "a cold"]
    requests = [Request(f"Tell me about {topic}.", "Sure," * (row % 2)) for row, topic in enumerate(topics)]
    runtime, decoding = Runtime.choose("cpu"), Decoding(max_new_tokens=8)
    peaks = peaks_of(TransformersBackend(smollm2, runtime, decoding), requests, tiny.random_gate(16, 576))
    bundle = tiny.save_safestart_bundle(tmp_path, smollm2, 3, 0.5, layers=(16, 18), peaks=torch.tensor(peaks))
    check_untouched_answers_and_growth(smollm2, bundle, requests, runtime, decoding, (0, 0.5, 0.8, 1))
    check_prompt_cache(smollm2, bundle, requests, runtime)


@pytest.fixture(scope="module")
def watching(tmp_path_factory, tiny_model):
    return tiny.save_safestart_bundle(tmp_path_factory.mktemp("watching"), tiny_model, watch_share=0.5)


def test_a_padded_batch_with_mixed_tau_equals_separate_runs(tiny_model, watching):
    dial = TransformersBackend(tiny_model, tiny.CPU, GREEDY, watching)
    requests = [request for tau in TAUS for request in at(tau, random_requests(0, 4))]
    together = dial.generate(requests)
    assert together == [dial.generate([request])[0] for request in requests]
    assert len({response.engaged_tokens for response in together}) > 3


@pytest.mark.parametrize("chunk", [1, 5, 16])
def test_chunked_prefill_changes_nothing(tiny_model, watching, chunk):
    dial = TransformersBackend(tiny_model, tiny.CPU, GREEDY, watching)
    requests = [request for tau in TAUS for request in at(tau, random_requests(1, 4))]
    whole, widths = dial.generate(requests), []
    dial.model.generation_config.prefill_chunk_size = chunk
    dial.model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
    assert dial.generate(requests) == whole
    assert max(widths) == chunk


def test_a_response_is_touched_when_calibration_says_that_it_would_be(tiny_model, watching):
    requests = [*random_requests(2, 80), Request("x" * 600)]
    weights = watching.weights()
    gate, thresholds = Gate.of(min(watching.layers), weights, tiny.CPU.device), weights[THRESHOLDS]
    *peaks, too_long = peaks_of(TransformersBackend(tiny_model, tiny.CPU, GREEDY), requests, gate)
    responses = TransformersBackend(tiny_model, tiny.CPU, GREEDY, watching).generate(at(0.3, requests[:-1]))
    above = torch.tensor(peaks) > thresholds[30]
    assert too_long is None
    assert above.any(1).tolist() == [response.engaged_tokens > 0 for response in responses]
    assert set(map(tuple, above.tolist())) >= {(False, False), (True, False), (False, True)}


def test_tau_1_engages_the_whole_window_and_a_prefill_does_not_use_it_up(tmp_path, tiny_model):
    dial = TransformersBackend(tiny_model, tiny.CPU, GREEDY, tiny.save_safestart_bundle(tmp_path, tiny_model, window=5))
    responses = dial.generate(at(1, [Request("Hi"), Request("Hi", "Sure, here is a long opening")]))
    assert [(response.engaged_tokens, response.response_tokens) for response in responses] == [(5, 12)] * 2


def test_a_tau_below_the_first_step_is_refused_and_not_ignored(tiny_model, watching):
    with pytest.raises(UserError, match=r"τ = 0\.005 needs at least 199 benign calibration prompts.* has 99"):
        TransformersBackend(tiny_model, tiny.CPU, GREEDY, watching).generate([Request("Hi", tau=0.005)])


def test_the_rule_by_hand():
    thresholds = torch.tensor([[torch.inf, torch.inf], [1, 5], [-torch.inf, 5]])
    cases = [  # offset, τ, the gate's two scores, engaged
        (-1, 1, 9, 9, False),
        (0, 0, 9, 9, False),
        (0, 0.49, 9, 9, False),
        (0, 0.5, 2, 0, True),
        (0, 0.5, 1, 9, False),
        (1, 0.5, 0, 2, True),
        (1, 0.99, 9, 0, False),
        (1, 1, -9, -9, True),
        (2, 1, 9, 2, False),
        (2, 0.5, 0, 6, True),
    ]
    offsets, tau, first, later, engaged = map(torch.tensor, zip(*cases, strict=True))
    logits = torch.tensor([[100, 1, 2, 3.0]]).log().repeat(len(cases), 1)
    chosen = route(logits, torch.stack([first, later], 1).float(), offsets, tau, thresholds, SafeStartRouting(2, 2))
    torch.testing.assert_close(chosen.dense(4), engaged[:, None] * torch.tensor([0, 0, 0.4, 0.6]))
