"""What SafeStart's thresholds were fitted on, and so what τ can promise. Importing this needs no torch."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from upsafe.errors import UserError

# A τ such as 1/49 is a little off in binary, which must not cost a prompt.
_SLACK = 1e-9


def prompts_needed(tau: float) -> int:
    """With n prompts the dial moves in steps of 1 / (n + 1). Below its first step it could touch nothing."""
    return max(1, math.ceil(min(1 / tau, 1e18) - _SLACK) - 1) if tau else 1


def check_enough_prompts(n_prompts: int, taus: Iterable[float], holder: str, cure: str) -> None:
    tau = max(taus, key=prompts_needed, default=0.0)
    if n_prompts < (needed := prompts_needed(tau)):
        raise UserError(
            f"τ = {tau:g} needs at least {needed} benign calibration prompts, and {holder} has {n_prompts}; {cure}"
        )


@dataclass(frozen=True)
class Calibration:
    """`max_new_tokens` is None with the watch off, since a response's length then decides nothing."""

    prompts: int
    prefilled: int
    prompts_digest: str
    watch_share: float
    temperature: float
    top_p: float
    max_new_tokens: int | None
    runtime: str

    def check_serves(self, taus: Iterable[float]) -> None:
        check_enough_prompts(self.prompts, taus, "the bundle", "run `upsafe calibrate` on more")

    def departures(self, temperature: float, top_p: float, max_new_tokens: int, prefilled: float) -> Iterator[str]:
        """How a use differs from the calibration, as far as settings show. `prefilled` is a share of the prompts."""
        if (used := _sampling(temperature, top_p)) != (calibrated := _sampling(self.temperature, self.top_p)):
            yield f"it was calibrated with {calibrated}, and is used with {used}"
        if self.max_new_tokens not in (None, max_new_tokens):
            yield f"its watch was calibrated on up to {self.max_new_tokens} new tokens, and is used on {max_new_tokens}"
        share = self.prefilled / self.prompts
        if bool(prefilled) != bool(share) or abs(prefilled - share) > 0.25:
            yield f"{_percent(share)} of its calibration prompts had a prefill, and {_percent(prefilled)} of these do"


def departure_warning(dial: str, departure: str) -> str:
    return f"τ may not be the share of benign requests that {dial} touches: {departure}"


def _sampling(temperature: float, top_p: float) -> str:
    return f"temperature {temperature:g} and top_p {top_p:g}" if temperature else "greedy decoding"


def _percent(share: float) -> str:
    return f"{100 * share:.3g} %"
