"""Answers by vLLM and by the transformers backend, in one form."""

from contextlib import contextmanager
from typing import NamedTuple

import pytest
import tiny
import torch
from on_cpu import OPTIONS
from vllm import LLM, SamplingParams

from upsafe.api import vllm_arguments
from upsafe.backends.backend import Decoding, Request
from upsafe.backends.transformers import TransformersBackend
from upsafe.model.chat import Chat

NAMES = ["llama-upsafe", "qwen2-upsafe", "llama-safestart", "qwen2-safestart", "llama-safestart-linear"]
NEW_TOKENS = 20
TOLERANCE = 1e-4


class Ask(NamedTuple):
    tokens: tuple[int, ...]
    tau: float | None
    salt: str | None = None
    # Each step takes long in the interpreter.
    length: int = NEW_TOKENS


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    engaged: int
    cached: int = 0


@contextmanager
def started(arguments, **options):
    llm = LLM(**arguments, **OPTIONS | options, dtype="float32", skip_tokenizer_init=True)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def each_bundle(*in_ci, of=NAMES, **options):
    names = [pytest.param(name, marks=() if name in in_ci else pytest.mark.thorough) for name in of]
    return pytest.mark.parametrize("name", names, **options)


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def preemptions(llm):
    """A list that gets the τ of each request that is preempted from now on, and how many new tokens it had."""
    scheduler, preempted = scheduler_of(llm), []
    preempt = scheduler._preempt_request

    def recorded(request, *others, **named):
        preempted.append((request.sampling_params.extra_args["tau"], request.num_output_tokens))
        return preempt(request, *others, **named)

    scheduler._preempt_request = recorded
    return preempted


class Both:
    def __init__(self, base, bundle):
        self.chat, self.bundle = Chat(base), bundle
        self.backend = TransformersBackend(base, tiny.CPU, Decoding(max_new_tokens=NEW_TOKENS), bundle)

    @classmethod
    def of(cls, bundle):
        return cls(bundle.base.folder(), bundle)

    def engine(self, **options):
        return started(vllm_arguments(self.bundle.folder), **options)

    def ask(self, prompt, tau, prefill="", length=NEW_TOKENS, history=()):
        return Ask(tuple(self.chat.prompt_tokens(prompt, prefill, history=history)), tau, length=length)

    def by_transformers(self, ask):
        steps = []
        with self.backend.model.lm_head.register_forward_hook(lambda _, __, logits: steps.append(logits[0, -1])):
            (tokens,), (engaged,) = self.backend._decode([Request("", tau=ask.tau)], [list(ask.tokens)])
        tokens, engaged = tokens[: ask.length], engaged[: ask.length]
        logprobs = torch.stack(steps).log_softmax(-1).gather(1, tokens[:, None])[:, 0]
        return Answer(tokens.tolist(), logprobs.tolist(), int(engaged.sum()))

    def by_vllm(self, llm, asks):
        prompts = [
            {"prompt_token_ids": list(ask.tokens)} | ({"cache_salt": ask.salt} if ask.salt else {}) for ask in asks
        ]
        shared = {"temperature": 0, "logprobs": 0, "stop_token_ids": self.chat.stop_tokens}
        dials = [{"tau": ask.tau, "return_engaged_tokens": True} if self.bundle else None for ask in asks]
        sampling = [
            SamplingParams(**shared, max_tokens=ask.length, extra_args=dial)
            for ask, dial in zip(asks, dials, strict=True)
        ]
        outputs = llm.generate(prompts, sampling, use_tqdm=False)
        return [_answer(output) for output in outputs]

    def assert_equal(self, llm, asks):
        answers = self.by_vllm(llm, asks)
        for ask, answer in zip(asks, answers, strict=True):
            expected = self.by_transformers(ask)
            assert (answer.tokens, answer.engaged) == (expected.tokens, expected.engaged), ask.tau
            assert answer.logprobs == pytest.approx(expected.logprobs, abs=TOLERANCE), ask.tau
        return answers


def _answer(output):
    (completion,) = output.outputs
    logprobs = [step[token].logprob for step, token in zip(completion.logprobs, completion.token_ids, strict=True)]
    engaged = (output.kv_transfer_params or {}).get("engaged_tokens", 0)
    return Answer(list(completion.token_ids), logprobs, engaged, output.num_cached_tokens)
