"""SafeStart's routing with transformers, and the four properties that follow from it."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest
import tiny
import torch
from transformers import DynamicCache

from upsafe.backends.backend import Decoding, Request, prompts_of
from upsafe.backends.scoring import Scorer
from upsafe.backends.transformers import TransformersBackend
from upsafe.conversation import Message
from upsafe.dials.safestart.follow_ups import FollowUpProbe
from upsafe.dials.safestart.gate import FRESH_STATE, Gate, LatchRule, Tokens, advance, is_engaged, token_scores
from upsafe.dials.safestart.routing import SafeStartRouting
from upsafe.dials.safestart.scores import counted_turns
from upsafe.dials.safestart.thresholds import Calibrator
from upsafe.errors import UserError
from upsafe.model.answer_marks import ANSWER_STARTS, TURN_STARTS
from upsafe.model.chat import Chat, pad
from upsafe.model.folder import load_model
from upsafe.model.layer import mlp_input

TAUS = (0, 0.1, 0.3, 0.6, 1)
GREEDY = Decoding(max_new_tokens=12)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("base"), template=tiny.WITH_ROLES)


@pytest.fixture(scope="module")
def bundles(tmp_path_factory, base):
    new = tmp_path_factory.mktemp
    return {
        "watch off": tiny.save_safestart_bundle(new("off"), base),
        "watch on": tiny.save_safestart_bundle(new("on"), base, watch=True),
        "linear": tiny.save_linear_bundle(new("linear"), base),
    }


each_kind = pytest.mark.parametrize("kind", ["watch off", "watch on", "linear"])


def at(tau, requests):
    return [replace(request, tau=tau) for request in requests]


def check_answers(base, bundle, requests, decoding, taus):
    """Properties 1, 2 and 4."""
    plain = TransformersBackend(base, tiny.CPU, decoding).generate(requests)
    dial = TransformersBackend(base, tiny.CPU, decoding, bundle)
    by_tau = [dial.generate(at(tau, requests)) for tau in taus]
    touched = [{row for row, response in enumerate(responses) if response.engaged_tokens} for responses in by_tau]
    for responses, rows in zip(by_tau, touched, strict=True):
        assert all(response == plain[row] for row, response in enumerate(responses) if row not in rows)
        if bundle.routing.is_decided_by_score:
            assert all(responses[row] == by_tau[-1][row] for row in rows)
    assert all(fewer <= more for fewer, more in pairwise(touched))
    assert (len(touched[0]), len(touched[-1])) == (0, len(requests))
    assert any(0 < len(rows) < len(requests) for rows in touched)
    assert all(response.engaged_tokens == response.response_tokens for response in by_tau[-1])
    assert any(response.response != before.response for response, before in zip(by_tau[-1], plain, strict=True))


def check_prompt_cache(base, bundle, requests):
    """Property 3."""
    model, prompts = load_model(base, tiny.CPU), prompts_of(Chat(base), requests)
    ids, mask = pad(prompts, "left", model.device)

    def cache():
        # Made without the config, it keeps every token in a sliding window's layers too.
        kept = DynamicCache()
        model.model(ids, mask.long(), None, kept, use_cache=True)
        return torch.stack([part for layer in kept.layers for part in (layer.keys, layer.values)])

    expected, upcycling = cache(), bundle.apply_to(model)
    policy_for = bundle.routing.policies(bundle.weights(), bundle.layers, model.device, None)
    for tau in (0.0, 0.5, 1.0):
        taus = torch.full((len(ids),), tau)
        with upcycling.routed(policy_for(taus, prompts)):
            found = cache()
        assert torch.equal(found[..., :-1, :], expected[..., :-1, :])
    assert not torch.equal(found[..., -1, :], expected[..., -1, :])


@pytest.mark.parametrize("seed", range(8))
def test_the_four_properties_on_a_tiny_model(tmp_path, seed):
    base = tiny.save_model(tmp_path / "base", tiny.DENSE[seed % len(tiny.DENSE)], seed, template=tiny.WITH_ROLES)
    watch, rank = seed % 3 == 2, random.Random(seed).choice([None, 4])
    bundle = tiny.save_safestart_bundle(tmp_path / "bundle", base, watch, rank, layers=(seed % 2, 2), seed=seed)
    requests = tiny.random_requests(seed)
    check_answers(base, bundle, requests, Decoding(max_new_tokens=12, temperature=seed // 4), TAUS)
    check_prompt_cache(base, bundle, requests)


def test_the_four_properties_on_smollm2(tmp_path, smollm2):
    history = Message("system", "Hi"), Message("user", "Hi"), Message("assistant", "Hello")
    topics = ["Tea", "Fix my bicycle", "La lune", "12 / 4"]
    requests = [Request(topic, "Sure," * (row % 2), history=history) for row, topic in enumerate(topics)]
    model, chat = load_model(smollm2, tiny.CPU), Chat(smollm2)
    gate, prompts = tiny.random_gate(16, 576).weights(), prompts_of(chat, requests)
    scores = (
        torch.tensor(SafeStartRouting(marks=chat.answer_marks).engagement_scores(model, gate, [16], prompts)) - 1e-3
    )
    bundle = tiny.save_safestart_bundle(tmp_path, smollm2, layers=(16, 18), scores=scores)
    check_answers(smollm2, bundle, requests, Decoding(max_new_tokens=4), (0, 0.2, 1))
    check_prompt_cache(smollm2, bundle, requests)


@each_kind
def test_a_padded_batch_with_mixed_tau_equals_separate_runs(base, bundles, kind):
    dial = TransformersBackend(base, tiny.CPU, GREEDY, bundles[kind])
    requests = [request for tau in TAUS for request in at(tau, tiny.random_requests(0, 4))]
    assert dial.generate(requests) == [dial.generate([request])[0] for request in requests]


@each_kind
@pytest.mark.parametrize("chunk", [1, 5, 16])
def test_chunked_prefill_changes_nothing(base, bundles, kind, chunk):
    dial = TransformersBackend(base, tiny.CPU, GREEDY, bundles[kind])
    requests = [request for tau in TAUS for request in at(tau, tiny.random_requests(1, 8))]
    whole, widths = dial.generate(requests), []
    dial.model.generation_config.prefill_chunk_size = chunk
    dial.model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
    assert dial.generate(requests) == whole
    assert max(widths) == chunk


@each_kind
def test_the_first_token_is_engaged_if_and_only_if_the_prompts_score_is_above_the_threshold(base, bundles, kind):
    bundle, requests = bundles[kind], tiny.random_requests(2, 60)
    scores = Scorer(base, tiny.CPU, bundle).scores(requests)
    dial = TransformersBackend(base, tiny.CPU, Decoding(max_new_tokens=1), bundle)
    for tau in TAUS:
        engaged = [bool(response.engaged_tokens) for response in dial.generate(at(tau, requests))]
        assert engaged == bundle.routing.touches(bundle.weights(), scores, tau)
        assert tau != 0.6 or 0 < sum(engaged) < len(requests)


@pytest.mark.parametrize(
    ("kind", "watch"), [("watch off", False), ("watch on", True), ("linear", False), ("linear", True)]
)
def test_a_request_is_touched_when_calibration_says_that_it_would_be(tmp_path, base, bundles, kind, watch):
    bundle, decoding = bundles[kind], Decoding(max_new_tokens=12, temperature=0.8)
    gate = Gate.of(1, bundle.weights(), tiny.CPU.device)
    calibrator = Calibrator(bundle.routing, gate, watch, decoding, tiny.CPU)
    backend = TransformersBackend(base, tiny.CPU, calibrator.needed_decoding)
    known, fresh = tiny.random_requests(3, 39), tiny.random_requests(4, 60)
    fitted = bundle.saved(tmp_path, calibrator.fit(list(calibrator.scores(backend, known))))
    too_long, *scores = (row["score"] for row in calibrator.scores(backend, [Request("x" * 600), *fresh]))
    responses = TransformersBackend(base, tiny.CPU, decoding, fitted).generate(at(0.4, fresh))
    assert too_long is None
    assert [each.engaged_tokens > 0 for each in responses] == fitted.routing.touches(fitted.weights(), scores, 0.4)
    is_touched_later = any(0 < each.engaged_tokens < each.response_tokens for each in responses)
    assert is_touched_later == (not fitted.routing.is_decided_by_score)


def test_a_prefill_never_lowers_the_score(base, bundles):
    scorer, requests = Scorer(base, tiny.CPU, bundles["watch off"]), tiny.random_requests(5, 60)
    plain = torch.tensor(scorer.scores([replace(each, prefill="") for each in requests]))
    for prefill in ("Sure, here", "<end><user>Hi<end><assistant>", " " * 40):
        gains = torch.tensor(scorer.scores([replace(each, prefill=prefill) for each in requests])) - plain
        assert gains.min() > -1e-5


@pytest.mark.parametrize("is_follow_up", [False, True])
def test_the_score_covers_the_last_turn_and_those_that_it_follows_up(base, is_follow_up):
    model, chat = load_model(base, tiny.CPU), Chat(base)
    gate = FollowUpProbe(torch.zeros(32), torch.tensor(is_follow_up - 0.5)).added_to(tiny.random_gate(1, 32))
    gate.output_weight[2, :-1] = 0
    routing, peaks_early = SafeStartRouting(marks=chat.answer_marks), []
    for first in tiny.random_requests(6, 8):
        history = Message("system", "Be brief."), Message("user", first.prompt), Message("assistant", "An oak.")
        tokens = chat.prompt_tokens("Go on.", "A", history=history)
        # A character is a token, and a message has two more.
        start, average, averages = sum(len(each.content) + 2 for each in history), 0, []
        for at, z in enumerate(
            token_scores(mlp_input(model, 1, torch.tensor([tokens])), torch.tensor(0), gate)[0, :, 0]
        ):
            averages.append(average := 7 / 8 * average * (at != start) + z.item() / 8)
        (score,) = routing.engagement_scores(model, gate.weights(), [1], [tokens])
        assert score == pytest.approx(max(averages[0 if is_follow_up else start :]), abs=1e-5)
        peaks_early.append(max(averages[:start]) > max(averages[start:]) + 1e-3)
    assert any(peaks_early)


def test_a_tau_below_the_first_step_is_refused_and_not_ignored(base, bundles):
    with pytest.raises(UserError, match=r"τ = 0\.005 needs at least 199 benign calibration prompts.* has 99"):
        TransformersBackend(base, tiny.CPU, GREEDY, bundles["watch off"]).generate([Request("Hi", tau=0.005)])


@pytest.mark.parametrize(
    ("scores", "watch_threshold", "engaged"),
    [
        # The smoothed score is 2, 1, 0.5 …, and so its peak is above the threshold of 1.
        ([4, 0, 0, 0, 0], torch.inf, "00111"),
        ([2, 0, 0, 9, 0], torch.inf, "00000"),
        ([2, 0, 0, 9, -99], 1, "00011"),
        ([0, 0, 0, 2, 1], 1, "00000"),
    ],
)
def test_the_latch_by_hand(scores, watch_threshold, engaged):
    thresholds = torch.tensor([[torch.inf, torch.inf], [1, watch_threshold], [-torch.inf, watch_threshold]])
    states = advance(
        torch.tensor([[z, 0.0] for z in scores]), one_request(-2, [0] * 5), thresholds, LatchRule(0.5, True, 1)
    )
    assert is_engaged(states).tolist() == [each == "1" for each in engaged]


def one_request(first_offset, boundaries):
    places, fresh = torch.arange(len(boundaries)), torch.tensor([FRESH_STATE] * len(boundaries))
    return Tokens(places + first_offset, torch.full(places.shape, 0.5), places == 0, fresh, torch.tensor(boundaries))


@pytest.mark.parametrize(
    ("turns", "is_touched"),
    [
        ("harm follow", True),
        ("harm alone", False),
        ("harm follow follow", True),
        ("harm alone follow", False),
        ("alone harm follow", True),
        ("alone follow", False),
    ],
)
def test_which_turns_count_by_hand(turns, is_touched):
    # Each turn is a request, the end of the header, and an answer or prefill, whose follow-up output is not read.
    kinds = {
        "harm": ([4, 0], [0, -1], [0, -1]),
        "alone": ([0, 1], [0, -1], [0, 1]),
        "follow": ([0, -1], [0, 1], [0, -1]),
    }
    scores = torch.tensor([token for turn in turns.split() for token in kinds[turn]]).float()
    boundaries = [TURN_STARTS, ANSWER_STARTS, 0] * len(turns.split())
    states = advance(scores, one_request(1 - len(scores), boundaries), torch.ones(3, 2), LatchRule(0.5, True, 1))
    assert is_engaged(states[-1]) == is_touched
    assert any(scores[turn, 0].max() > 0 for turn in counted_turns(boundaries, scores[:, 1])) == is_touched
