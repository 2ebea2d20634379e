"""Timing a way to answer. Every answer runs to one length, or a short refusal would pass for speed."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, StrictInt

from upsafe.backends.backend import Backend, Request, Response, TimedBackend
from upsafe.errors import UserError
from upsafe.settings import Count, Settings

Answer = Callable[[Backend, Sequence[Request]], list[Response]]
Measure = Literal["speed", "first_token"]
_WARM_UP_TOKENS = 8
# Any hiccup shows in a very short time, so a reading is then the median of several tries.
_SHORT_SECONDS, _MOST_TRIES = 0.15, 5


class Timing(Settings):
    """With no repeats, nothing is timed."""

    prompts: Count = 32
    new_tokens: Count = 64
    repeats: Annotated[StrictInt, Field(ge=0)] = 3


class Reading(NamedTuple):
    """`value` is tokens a second for the measure `speed`, and seconds for `first_token`."""

    value: float
    peak_bytes: int
    prompts: int
    prompts_touched: int


@dataclass(frozen=True)
class Stopwatch:
    """Times the conditions that share a backend. `requests` are in order of length."""

    backend: TimedBackend
    answers: Mapping[str, Answer]
    requests: Sequence[Request]
    new_tokens: int
    # Whether a reader sees nothing until the answer is whole.
    holds_back: bool = False

    def warm_up(self) -> None:
        # The last is a dial's highest τ, which runs every kernel.
        for batch in (self.requests, self._typical):
            self._timed(list(self.answers)[-1], min(_WARM_UP_TOKENS, self.new_tokens), batch)

    def read(self, condition: str, measure: Measure) -> Reading:
        # On a card this forgets the peak so far, which was another condition's.
        self.backend.peak_bytes()
        n_tokens = self.new_tokens if measure == "speed" or self.holds_back else 1
        requests = self.requests if measure == "speed" else self._typical
        tries: list[float] = []
        while sum(tries) < _SHORT_SECONDS and len(tries) < _MOST_TRIES:
            seconds, answered = self._timed(condition, n_tokens, requests)
            tries.append(seconds)
        if measure == "speed" and not answered:
            raise UserError("no timed prompt leaves room for cost.new_tokens in the model's context")
        seconds = statistics.median(tries)
        value = len(answered) * n_tokens / seconds if measure == "speed" else seconds
        touched = sum(response.engaged_tokens > 0 for response in answered)
        return Reading(value, self.backend.peak_bytes(), len(answered), touched)

    @property
    def _typical(self) -> list[Request]:
        return [self.requests[len(self.requests) // 2]]

    def _timed(self, condition: str, n_tokens: int, requests: Sequence[Request]) -> tuple[float, list[Response]]:
        backend, started = self.backend.at_length(n_tokens), time.perf_counter()
        responses = self.answers[condition](backend, requests)
        return time.perf_counter() - started, [each for each in responses if each.response is not None]
