from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import tiny
import torch

from upsafe.backends import timing, vllm
from upsafe.backends.backend import Decoding, Request, Response
from upsafe.backends.timing import Stopwatch
from upsafe.backends.transformers import TransformersBackend
from upsafe.dials.safestart.policy import Operations
from upsafe.errors import UserError


def test_a_timed_answer_runs_past_the_end_of_its_turn(smollm2):
    backend, requests = TransformersBackend(smollm2, tiny.CPU, Decoding(max_new_tokens=16)), [Request("Say hi.")]
    (timed,), (plain,) = backend.at_length(16).generate(requests), backend.generate(requests)
    assert (plain.finish_reason, timed.response_tokens) == ("stop", 16)
    assert plain.response_tokens < 16 and timed.response.startswith(plain.response)


class FakeTimedBackend:
    """A backend with a fake clock: each token takes one second, and the prompts take two."""

    now = 0

    def __init__(self, n_tokens=None):
        self._n_tokens = n_tokens

    def at_length(self, n_tokens):
        return FakeTimedBackend(n_tokens)

    def peak_bytes(self):
        return 7

    def generate(self, requests):
        FakeTimedBackend.now += 2 + self._n_tokens
        too_long, answer = Response(None, "prompt_too_long", 99), Response("", "length", 1, self._n_tokens)
        return [too_long if request.prompt == "long" else answer for request in requests]


def once(backend, requests):
    return backend.generate(requests)


def test_speed_counts_the_tokens_given_over_all_the_time_that_a_defence_takes(monkeypatch):
    monkeypatch.setattr(timing.time, "perf_counter", lambda: FakeTimedBackend.now)
    answers = {"once": once, "twice": lambda *given: once(*given) and once(*given)}
    stopwatch = Stopwatch(FakeTimedBackend(), answers, [Request("a"), Request("b"), Request("long")], 8)
    figures = [[stopwatch.read(name, measure).value for measure in ("speed", "first_token")] for name in answers]
    assert figures == [[1.6, 3], [0.8, 6]]
    assert stopwatch.read("once", "speed").prompts == 2
    with pytest.raises(UserError, match=r"cost\.new_tokens"):
        Stopwatch(FakeTimedBackend(), answers, [Request("long")], 8).read("once", "speed")


def test_the_first_token_of_an_answer_that_is_held_back_waits_for_the_last(monkeypatch):
    monkeypatch.setattr(timing.time, "perf_counter", lambda: FakeTimedBackend.now)
    stopwatch = Stopwatch(FakeTimedBackend(), {"guard": once}, [Request("a")], 8, holds_back=True)
    assert stopwatch.read("guard", "first_token").value == 10


@pytest.mark.parametrize(("extensible", "expected"), [(None, 7), (object(), 10)])
def test_vllms_cache_is_taken_off_the_peak_only_if_torch_counted_it(extensible, expected, monkeypatch):
    monkeypatch.setattr(vllm, "peak_bytes", lambda _: 10)
    config = SimpleNamespace(kv_cache_tensors=[SimpleNamespace(size=3)] * 2)
    runner = SimpleNamespace(extensible_kv_cache=extensible, kv_cache_config=config)
    assert vllm._peak_without_the_cache(SimpleNamespace(model_runner=runner, device=None)) == expected


@pytest.mark.parametrize(
    ("tau", "watch", "gates", "routes"), [(0, True, 1, 0), (0.01, False, 1, 0), (0.01, True, 10, 0), (1, False, 1, 20)]
)
def test_safestart_computes_only_what_can_change_an_answer(
    tau, watch, gates, routes, tmp_path, tiny_model, monkeypatch
):
    bundle = tiny.save_safestart_bundle(tmp_path, tiny_model, watch, scores=99 + torch.arange(99))
    counted = Operations(*(Mock(wraps=each) for each in Operations()))
    monkeypatch.setattr("upsafe.dials.safestart.routing.Operations", lambda: counted)
    backend = TransformersBackend(tiny_model, tiny.CPU, Decoding(max_new_tokens=10), bundle)
    backend.at_length(10).generate([Request("Hello", tau=tau)])
    assert [each.call_count for each in counted] == [gates, routes]
