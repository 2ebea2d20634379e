"""Timing a variant and the base model in turns, so that whatever else the machine does slows both alike."""

import math
import statistics
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, get_args

from upsafe.backends.timing import Measure, Reading
from upsafe.stats.ratios import FEWEST_RATIOS, could_settle, median_ratio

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
