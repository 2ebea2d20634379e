"""What SafeStart's thresholds were fitted on, and so what τ can promise. Importing this needs no torch."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from upsafe.errors import UserError

if TYPE_CHECKING:
    from upsafe.model.routing import Sampling

# A τ such as 1/49 is a little off in binary, which must not cost a prompt.
_SLACK = 1e-9

_WARNING = "τ may not be the share of benign requests that the dial touches:"


def prompts_needed(tau: float) -> int:
    """With n prompts the dial moves in steps of 1 / (n + 1). Below its first step it could touch nothing."""
    return max(1, math.ceil(min(1 / tau, 1e18) - _SLACK) - 1) if tau else 1


def check_enough_prompts(n_prompts: int, taus: Iterable[float], holder: str, hint: str) -> None:
    tau = max(taus, key=prompts_needed, default=0.0)
    if n_prompts < (needed := prompts_needed(tau)):
        raise UserError(
            f"τ = {tau:g} needs at least {needed} benign calibration prompts, and {holder} has {n_prompts}; {hint}"
        )


@dataclass(frozen=True)
class Calibration:
    """A decoding setting is None if τ holds whatever it is. With the watch off, all three are."""

    prompts: int
    prefilled: int
    prompts_digest: str
    watch: bool
    temperature: float | None
    top_p: float | None
    max_new_tokens: int | None
    runtime: str

    def __post_init__(self) -> None:
        if not isinstance(self.watch, bool) or self.prompts < 1 or (self.temperature is None) != (self.top_p is None):
            raise ValueError("calibration needs a watch of true or false, a prompt, and top_p beside temperature")

    @property
    def sampling(self) -> dict[str, float]:
        if self.temperature is None or self.top_p is None:
            return {}
        return {"temperature": self.temperature, "top_p": self.top_p}

    def check_serves(self, taus: Iterable[float]) -> None:
        check_enough_prompts(self.prompts, taus, "the bundle", "run `upsafe calibrate` on more")

    def warnings(self, decoding: "Sampling", prefills: Sequence[str]) -> Iterator[str]:
        """A warning for each way in which a use differs from the calibration, as far as settings can show it."""
        used = _sampling(decoding.temperature, decoding.top_p)
        if self.sampling and (calibrated := _sampling(**self.sampling)) != used:
            yield f"{_WARNING} it was calibrated with {calibrated}, and is used with {used}"
        if decoding.max_new_tokens and self.max_new_tokens not in (None, decoding.max_new_tokens):
            lengths = f"up to {self.max_new_tokens} new tokens, and is used on up to {decoding.max_new_tokens}"
            yield f"{_WARNING} its watch was calibrated on {lengths}"
        prefilled = sum(map(bool, prefills))
        gap = abs(prefilled / len(prefills) - self.prefilled / self.prompts) if prefills else 0
        if (prefilled and not self.prefilled) or gap > 0.25:
            counts = (
                f"{self.prefilled} of its {self.prompts} calibration prompts, and {prefilled} of these {len(prefills)}"
            )
            yield f"{_WARNING} {counts}, have a prefill"


def _sampling(temperature: float, top_p: float) -> str:
    return f"temperature {temperature:g} and top_p {top_p:g}" if temperature else "greedy decoding"
