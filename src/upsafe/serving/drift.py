"""Noticing that live traffic is no longer like the prompts that τ was calibrated on."""

import re
from collections import deque
from collections.abc import Collection, Sequence
from functools import lru_cache

from scipy.special import betaincinv

from upsafe.hashing import digest

WINDOW, FEWEST = 200, 20
# The test runs again at every request, so an alarm needs strong evidence. It ends once the evidence is weak.
_RISK_TO_START, _RISK_TO_END = 0.0001, 0.1
_RISK_OF_CALIBRATION = 0.01


class TouchedShareDrift:
    def __init__(self, calibration_prompts: int) -> None:
        self._prompts, self._recent = calibration_prompts, deque[tuple[float, bool]](maxlen=WINDOW)
        self.alarm: str | None = None

    def note(self, tau: float, is_touched: bool) -> None:
        self._recent.append((_most_touched(int(tau * (self._prompts + 1) * (1 + 1e-6)), self._prompts), is_touched))
        n, (allowed, touched) = len(self._recent), map(sum, zip(*self._recent, strict=True))
        risk = _RISK_TO_END if self.alarm else _RISK_TO_START
        # Clopper and Pearson's bound. With mixed τ the count varies less than it assumes, so it errs towards silence.
        if n < FEWEST or not touched or betaincinv(touched, n - touched + 1, risk) <= allowed / n:
            self.alarm = None
        elif not self.alarm:
            self.alarm = (
                f"{touched} of the last {n} requests were touched, and the calibration allows "
                f"{100 * allowed / n:.1f} %. Attacks raise that share too, so read some of them. "
                "If they are benign, run `upsafe calibrate` on them"
            )


class SystemPromptDrift:
    def __init__(self, known: Collection[str] | None) -> None:
        """`known` are the `system_key` values that τ holds for. Without them, those of the first requests count."""
        self._known, self._recent = known, deque[str](maxlen=FEWEST)
        self._reference = "it was calibrated or certified with" if known else "its first requests had"
        self._is_learning = known is None
        self.alarm: str | None = None

    def note(self, key: str) -> None:
        self._recent.append(key)
        if len(self._recent) < FEWEST:
            return
        if self._is_learning:
            self._known, self._is_learning = steady_keys(self._recent), False
        new = sum(each not in self._known for each in self._recent) if self._known else 0
        if new <= FEWEST // 4:
            self.alarm = None
        elif new > FEWEST // 2 and not self.alarm:
            self.alarm = (
                f"{new} of the last {FEWEST} requests have another system prompt than {self._reference}."
                " The gate reads it, so τ may no longer hold; run `upsafe calibrate` on such requests"
            )


def system_key(system_prompt: str) -> str:
    """A new date or count does not make a new system prompt."""
    return digest(re.sub(r"\d+", "0", system_prompt.strip()))[:16]


def steady_keys(keys: Sequence[str]) -> list[str] | None:
    """The distinct ones. None if most requests have their own, since then a new one says nothing."""
    return sorted(distinct) if len(distinct := set(keys)) <= max(1, len(keys) // 4) else None


@lru_cache(maxsize=4096)
def _most_touched(rank: int, prompts: int) -> float:
    """The share of benign requests above the `rank`-th highest of so many scores, at the high end of its range."""
    if not 0 < rank <= prompts:
        return float(rank > 0)
    return float(betaincinv(rank, prompts + 1 - rank, 1 - _RISK_OF_CALIBRATION))
