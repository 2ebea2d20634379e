"""What a study certified of a bundle. Importing this needs no torch."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Certificate:
    """`bundle_key` ties it to the weights, routing and base model that were certified."""

    tau: float
    # `temperature`, `top_p` and `max_new_tokens`.
    decoding: dict[str, Any]
    # `harm`, `over_refusal` and `risk`.
    limits: dict[str, float]
    harm_metric: str
    judges: list[dict[str, Any]]
    uses_system_prompt: bool
    # None unless the study asked to share them.
    system_prompts: list[str] | None
    on_test: str
    study: str
    bundle_key: str = ""

    def describe(self) -> str:
        harm = self.harm_metric.removesuffix("ful")
        limits = f"{100 * self.limits['harm']:g} % {harm} and {100 * self.limits['over_refusal']:g} % over-refusal"
        return f"τ = {self.tau:g} is certified for at most {limits}"
