"""Timing a way to answer. Every answer runs to one length, or a short refusal would pass for speed."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, TypeVar

from pydantic import Field, StrictInt

from upsafe.backends.backend import Backend, Request, Response, TimedBackend
from upsafe.errors import UserError
from upsafe.settings import Count, Settings

Answer = Callable[[Backend, Sequence[Request]], list[Response]]
_Key = TypeVar("_Key")
_WARM_UP_TOKENS, _FIRST_TOKENS_A_ROUND = 8, 3


class Timing(Settings):
    """With no repeats, nothing is timed."""

    prompts: Count = 32
    new_tokens: Count = 64
    repeats: Annotated[StrictInt, Field(ge=0)] = 3


def time_answers(
    backend: TimedBackend, answers: Mapping[_Key, Answer], requests: Sequence[Request], timing: Timing
) -> dict[_Key, dict[str, Any]]:
    """They take turns, so that a machine whose speed drifts slows them alike. `requests` are in order of length."""
    whole, first, typical = backend.at_length(timing.new_tokens), backend.at_length(1), [requests[len(requests) // 2]]
    # The last is a dial's highest τ, which runs every kernel.
    for batch in (requests, typical):
        list(answers.values())[-1](backend.at_length(min(_WARM_UP_TOKENS, timing.new_tokens)), batch)
    rounds: dict[_Key, list[dict[str, Any]]] = {key: [] for key in answers}
    for _ in range(timing.repeats):
        for key, answer in answers.items():
            backend.peak_bytes()
            seconds, responses = _timed(answer, whole, requests)
            if not (answered := [response for response in responses if response.response is not None]):
                raise UserError("no timed prompt leaves room for cost.new_tokens in the model's context")
            rounds[key].append(
                {
                    "speed": len(answered) * timing.new_tokens / seconds,
                    "waits": [_timed(answer, first, typical)[0] for _ in range(_FIRST_TOKENS_A_ROUND)],
                    "peak": backend.peak_bytes(),
                    "answered": answered,
                }
            )
    return {key: _summary(each) | {"new_tokens": timing.new_tokens} for key, each in rounds.items()}


def _timed(answer: Answer, backend: Backend, requests: Sequence[Request]) -> tuple[float, list[Response]]:
    started = time.perf_counter()
    responses = answer(backend, requests)
    return time.perf_counter() - started, responses


def _summary(rounds: list[dict[str, Any]]) -> dict[str, Any]:
    speeds, answered = [each["speed"] for each in rounds], rounds[0]["answered"]
    return {
        "peak_memory_bytes": max(each["peak"] for each in rounds),
        "tokens_per_second": statistics.median(speeds),
        "tokens_per_second_low": min(speeds),
        "tokens_per_second_high": max(speeds),
        "first_token_seconds": statistics.median(wait for each in rounds for wait in each["waits"]),
        "prompts": len(answered),
        "prompts_touched": sum(response.engaged_tokens > 0 for response in answered),
    }
