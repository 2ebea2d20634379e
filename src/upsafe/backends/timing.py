"""Timing a defence against the base model. The two take turns, so that other load on the machine slows both."""

import math
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, Protocol, get_args

from pydantic import Field, StrictInt

from upsafe.backends.backend import Backend, Request, Response, TimedBackend
from upsafe.errors import UserError
from upsafe.settings import Count, Settings

# The chance that the true median lies outside the range, however the noise is distributed.
_RISK = 0.1

# With fewer, not even the lowest and the highest ratio are that sure to hold the median between them.
FEWEST_RATIOS = math.ceil(math.log2(2 / _RISK))

# The top of a trusted range is at most this many times its bottom.
WIDEST_RANGE = 1.25


class Ratio(NamedTuple):
    """`value` is None if the ratios are too few, or too far apart."""

    value: float | None
    low: float
    high: float


def median_ratio(ratios: Sequence[float]) -> Ratio:
    """The range is the sign test's interval, and at least the middle half: stray ratios count only among few."""
    ordered, n, left_out = sorted(ratios), len(ratios), 0
    while left_out < n // 4 and 2 * sum(math.comb(n, count) for count in range(left_out + 2)) / 2**n <= _RISK:
        left_out += 1
    low, high = ordered[left_out], ordered[-1 - left_out]
    is_trusted = n >= FEWEST_RATIOS and high <= WIDEST_RANGE * low
    return Ratio(statistics.median(ratios) if is_trusted else None, low, high)


def could_settle(ratios: Sequence[float], more: int) -> bool:
    """Whether these give no result, and would if so many more all agreed."""
    if median_ratio(ratios).value is not None:
        return False
    return any(median_ratio([*ratios, *[each] * more]).value is not None for each in ratios)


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


_EXTRA_ROUNDS = 3

# So many conditions share a reading of the base model, which is in their midst: none is more than two readings from it.
CONDITIONS_A_BASE_READING = 4

# Where only one model fits, each is started so often. With a single start, other work that came and went meanwhile
# would slow all of its rounds alike, and so pass for its speed.
STARTS_APART = 2

Row = dict[str, Any]


class Contestant(Protocol):
    def read(self, condition: str, measure: Measure) -> Reading:
        """It loads its model first, if need be."""

    def unload(self) -> None: ...


@dataclass
class Rounds:
    """Of one condition and measure. A round is a reading of the condition, and one of the base model close to it."""

    condition: str
    measure: Measure
    own: list[Reading] = field(default_factory=list)
    base: list[Reading] = field(default_factory=list)

    @property
    def ratios(self) -> list[float]:
        return [own.value / base.value for own, base in zip(self.own, self.base, strict=True)]


class _Step(NamedTuple):
    """One reading, and the rounds that it is part of."""

    is_base: bool
    serves: list[Rounds]


def most_rounds(repeats: int) -> int:
    return max(repeats, FEWEST_RATIOS) + _EXTRA_ROUNDS


def take_turns(
    variant: Contestant, base: Contestant, conditions: Collection[str], repeats: int, *, both_fit: bool
) -> list[Rounds]:
    """Who goes first alternates. A ratio gets extra rounds for as long as they might settle it."""
    planned, most = max(repeats, FEWEST_RATIOS), most_rounds(repeats)
    # Who ends a turn begins the next, so each turn after the first takes one start.
    rounds_a_turn = 1 if both_fit else math.ceil(planned / (2 * STARTS_APART - 1))
    waiting = everything = [Rounds(name, measure) for measure in get_args(Measure) for name in conditions]
    turn = done = 0
    while waiting:
        count = min(rounds_a_turn, most - done)
        for is_base, serves in _steps(list(_groups(waiting)) * count, both_fit, backwards=turn % 2 == 1):
            contestant, other = (base, variant) if is_base else (variant, base)
            if not both_fit:
                other.unload()
            reading = contestant.read(serves[0].condition, serves[0].measure)
            for each in serves:
                (each.base if is_base else each.own).append(reading)
        turn, done = turn + 1, done + count
        waiting = [each for each in waiting if done < planned or could_settle(each.ratios, most - done)]
    return everything


def _groups(waiting: list[Rounds]) -> Iterator[list[Rounds]]:
    for measure in get_args(Measure):
        alike = [each for each in waiting if each.measure == measure]
        for start in range(0, len(alike), CONDITIONS_A_BASE_READING):
            yield alike[start : start + CONDITIONS_A_BASE_READING]


def _steps(groups: list[list[Rounds]], both_fit: bool, backwards: bool) -> list[_Step]:
    steps: list[_Step] = []
    for group in groups:
        own = [_Step(False, [each]) for each in group]
        own.insert(math.ceil(len(group) / 2), _Step(True, group))
        steps += reversed(own) if backwards else own
    return steps if both_fit else sorted(steps, key=lambda step: step.is_base, reverse=backwards)


def condition_row(rounds: Sequence[Rounds], condition: str) -> Row:
    speed, first_token = (each for each in rounds if each.condition == condition)
    row = _figures(speed.own, first_token.own) | _beside(speed.base, first_token.base)
    for each in (speed, first_token):
        row |= _ratio(each.measure, *median_ratio(each.ratios))
    return row


def base_row(rounds: Sequence[Rounds]) -> Row:
    speed, first_token = (
        max((each.base for each in rounds if each.measure == measure), key=len) for measure in get_args(Measure)
    )
    ratios = _ratio("speed", 1, 1, 1) | _ratio("first_token", 1, 1, 1)
    return _figures(speed, first_token) | _beside(speed, first_token) | ratios


def _figures(speed: list[Reading], first_token: list[Reading]) -> Row:
    return {
        "peak_memory_bytes": max(each.peak_bytes for each in (*speed, *first_token)),
        "tokens_per_second": _median(speed),
        "tokens_per_second_low": min(each.value for each in speed),
        "tokens_per_second_high": max(each.value for each in speed),
        "first_token_seconds": _median(first_token),
        "prompts": speed[0].prompts,
        "prompts_touched": speed[0].prompts_touched,
        "rounds": len(speed),
    }


def _beside(speed: list[Reading], first_token: list[Reading]) -> Row:
    return {"base_tokens_per_second": _median(speed), "base_first_token_seconds": _median(first_token)}


def _ratio(measure: Measure, value: float | None, low: float, high: float) -> Row:
    return {f"{measure}_vs_base": value, f"{measure}_vs_base_low": low, f"{measure}_vs_base_high": high}


def _median(readings: list[Reading]) -> float:
    return statistics.median(each.value for each in readings)
