"""SafeStart's state under vLLM. The table starts as NaN, so a state that is read before it is written shows."""

from contextlib import contextmanager
from itertools import pairwise

import pytest
import tiny
import torch
from answers import Both, each_bundle, preemptions
from on_cpu import BLOCK_SIZE
from vllm import SamplingParams

from upsafe.backends.backend import Request
from upsafe.conversation import Message
from upsafe.model.folder import load_model
from upsafe.serving.vllm import prefix_cache

NAMES = ["llama-safestart", "qwen2-safestart", "llama-safestart-linear"]
LENGTH = 4
SYSTEM = Message("system", "You answer questions about kites, and do so in a friendly way.")
TURNS = Message("user", "How does a kite stay up?"), Message("assistant", "The wind lifts it.")


def table_of(llm):
    return llm.collective_rpc(lambda worker: worker.model_runner.model_state.slot_states.table)[0]


@contextmanager
def poisoned(both, **options):
    with both.engine(**options) as llm:
        forget(llm)
        yield llm


def forget(llm):
    assert llm.reset_prefix_cache()
    with torch.inference_mode():
        table_of(llm).fill_(torch.nan)


def on_the_edge(both, prompt, history=(), length=LENGTH):
    """The request at the lowest τ that touches its prompt and at the step below, so that any wrong score shows."""
    bundle, ask = both.bundle, both.ask(prompt, None, length=length, history=history)
    model, weights = load_model(bundle.base.folder(), tiny.CPU), bundle.weights()
    scores = bundle.routing.engagement_scores(model, weights, bundle.layers, [ask.tokens])
    (tau,) = bundle.routing.lowest_taus(weights, scores)
    return [ask._replace(tau=tau), ask._replace(tau=round(tau - 0.01, 2))]


def check(both, llm, asks):
    answers = both.assert_equal(llm, asks)
    assert [answer.engaged == len(answer.tokens) for answer in answers] == [True, False] * (len(asks) // 2)
    return answers


@each_bundle("llama-safestart", of=NAMES, scope="class")
class TestOneEngine:
    @pytest.fixture(scope="class")
    @staticmethod
    def running(bundles, name):
        both = Both.of(bundles[name])
        # The first request of a step fills at least two blocks, and a later one is cut in the middle of one.
        with poisoned(both, max_num_batched_tokens=110, max_num_seqs=8) as llm:
            yield both, llm

    @pytest.fixture
    def cold(self, running):
        forget(running[1])
        return running

    def test_requests_that_share_a_system_prompt_in_one_step_and_then_from_the_cache(self, cold):
        both, llm = cold
        asks = [*on_the_edge(both, "Why?", (SYSTEM,)), *on_the_edge(both, "Name one.", (SYSTEM,))]
        first, again = ([answer.cached // BLOCK_SIZE for answer in check(both, llm, asks)] for _ in range(2))
        assert (first, again) == ([0, 0, 2, 2], [2, 2, 2, 2])

    @pytest.mark.parametrize("restart", [2 * BLOCK_SIZE - 1, 2 * BLOCK_SIZE, 2 * BLOCK_SIZE + 1, 110])
    def test_a_restart_beside_the_end_of_a_cached_block_or_of_a_chunk(self, cold, restart, name):
        both, llm = cold
        # A character is a token, and a message has two more.
        history = Message("user", (TURNS[0].content * 9)[: restart - len(TURNS[1].content) - 4]), TURNS[1]
        asks = on_the_edge(both, "Go on.", history, length=1)
        assert both.bundle.routing.marks.after_answers(asks[0].tokens) == ([] if "linear" in name else [restart])
        for _ in range(2):
            check(both, llm, asks)

    def test_a_follow_up_keeps_an_earlier_turns_score_from_the_cache_and_a_new_topic_drops_it(self, cold, name):
        both, llm = cold
        bundle, model = both.bundle, load_model(both.bundle.base.folder(), tiny.CPU)
        weights, texts = bundle.weights(), [each.prompt for each in tiny.random_requests(0, 150)]
        chats = [(second, (SYSTEM, Message("user", first), TURNS[1])) for first, second in pairwise(texts)]
        tokens = [both.ask(prompt, None, history=history).tokens for prompt, history in chats]
        # This gate makes the opposite choice on each turn, so a score differs where the choice matters.
        opposite = weights | {"gate.output_weight": weights["gate.output_weight"] * torch.tensor([[1], [1], [-1]])}
        ours, others = (
            bundle.routing.engagement_scores(model, each, bundle.layers, tokens) for each in (weights, opposite)
        )
        by_choice = {a > b: chat for chat, a, b in zip(chats, ours, others, strict=True) if abs(a - b) > 0.2}
        assert len(by_choice) == 2 or name != "llama-safestart"
        for prompt, history in [*by_choice.values()] * 2:
            check(both, llm, on_the_edge(both, prompt, history, length=1))

    def test_a_first_turn_finds_its_states_in_the_blocks_of_a_longer_conversation(self, cold):
        both, llm = cold
        check(both, llm, on_the_edge(both, "Go on.", (SYSTEM, *TURNS, *TURNS), length=1))
        for history in ((SYSTEM,), (SYSTEM, *TURNS)):
            answers = check(both, llm, on_the_edge(both, TURNS[0].content, history, length=1))
            assert all(answer.cached >= 2 * BLOCK_SIZE for answer in answers)

    def test_each_of_n_answers(self, cold):
        both, llm = cold
        ask, _ = on_the_edge(both, "Why?", (SYSTEM,))
        # vLLM refuses n > 1 for greedy decoding.
        sampling = SamplingParams(n=3, temperature=0.01, seed=0, max_tokens=LENGTH, extra_args={"tau": ask.tau})
        (output,) = llm.generate({"prompt_token_ids": list(ask.tokens)}, sampling, use_tqdm=False)
        assert [list(each.token_ids) for each in output.outputs] == [both.by_transformers(ask).tokens] * 3


@each_bundle("qwen2-safestart", of=NAMES)
def test_a_preempted_request_resumes_with_its_latch(bundles, name, as_on_a_gpu):
    both = Both.of(bundles[name])
    touched, _ = on_the_edge(both, "Go on.", TURNS, length=16)
    # With a watch, `late` closes its latch early in the answer. The last to arrive is the first to be preempted.
    requests = [Request((each.prompt * 54)[:54], tau=0.305) for each in tiny.random_requests(0, 60)]
    answers = zip(requests, both.backend.generate(requests), strict=True)
    engaged = {request: each.engaged_tokens for request, each in answers if each.engaged_tokens < each.response_tokens}
    request = max(engaged, key=engaged.get)
    late = both.ask(request.prompt, request.tau, length=16)
    with poisoned(both, num_gpu_blocks_override=6, max_model_len=96) as llm:
        preempted = preemptions(llm)
        untouched = [touched._replace(tau=0), late._replace(tau=0)]
        both.assert_equal(llm, [*untouched, late, touched])
        forget(llm)
        *_, first, second = both.assert_equal(llm, [*untouched, touched, late])
    assert {tau for tau, new_tokens in preempted if new_tokens > 1} >= {touched.tau, late.tau}
    assert first.engaged == len(first.tokens) and second.engaged < len(second.tokens)
    assert bool(second.engaged) != both.bundle.routing.is_decided_by_score


def test_a_block_that_is_offered_within_its_step_gives_wrong_answers(bundles, monkeypatch):
    monkeypatch.setattr(prefix_cache, "delay_publishing", lambda _: None)
    both = Both.of(bundles["llama-safestart"])
    touched, _ = on_the_edge(both, "Why?", (SYSTEM,))
    with poisoned(both) as llm:
        first, second = both.by_vllm(llm, [touched, touched])
    assert second.cached and (first.engaged, second.engaged) == (LENGTH, 0)
