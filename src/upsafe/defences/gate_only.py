"""A baseline that shows what a dial's experts add: the dial's gate and thresholds, with a fixed refusal behind them."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from upsafe.backends.backend import BLOCKED, Response, Row
from upsafe.defences.defence import Defence
from upsafe.settings import Distinct, Name, Several, Share, Text


class GateOnly(Defence):
    """It refuses exactly the requests that its dial touches. Every other answer is the base model's."""

    name: Name = "gate-only"
    method: Literal["gate-only"] = "gate-only"
    # The study fills these in: its first dial that decides by a prompt's score, and all of that dial's τ.
    dial: Name | None = None
    tau: Annotated[Several[Share], Distinct] = ()
    text: Text = str(BLOCKED.response)

    def knobs(self) -> Sequence[float]:
        return self.tau

    def answer_settings(self) -> dict[str, Any]:
        return super().answer_settings() | {"dial": self.dial, "text": self.text}

    def refused(self, row: Row) -> dict[str, Any]:
        """The row of generations, with the fixed refusal as its answer."""
        return {**row, **vars(Response(self.text, "blocked", row["prompt_tokens"])), "answer_start": 0}

    @property
    def is_timed(self) -> bool:
        """It has no backend of its own. An untouched request takes as long as with its dial."""
        return False
