"""SafeStart at inference: a bundle's settings for the gate and the latch, and what follows from them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from upsafe.dials.safestart.calibration import Calibration
from upsafe.dials.safestart.gate import START, Gate, LatchRule, levels
from upsafe.dials.safestart.policy import Operations, SafeStartPolicy
from upsafe.hashing import digest
from upsafe.model.answer_marks import AnswerMarks
from upsafe.model.layer import Route
from upsafe.model.routing import PolicyFactory, Routing, Sampling, Weights

THRESHOLDS = "gate.thresholds"


@dataclass(frozen=True)
class SafeStartRouting(Routing):
    """Engages the safety experts where the gate's score passes the threshold that was calibrated for τ."""

    method = "safestart"
    typical_tau = 0.1
    routes_every_token = False
    prompt_depends_on_tau = False
    is_calibrated = True
    buffers = (THRESHOLDS,)
    kernel_version = 2

    # The score restarts after each earlier answer: it covers all that came since the model last spoke.
    marks: AnswerMarks = AnswerMarks()
    # These three are the LatchRule. They differ from the defaults only in a bundle with a linear gate.
    smoothing: float = 7 / 8
    reads_prompt: bool = True
    window: int = 1
    # Every bundle has one. The kernel's checks do not.
    calibration: Calibration | None = None

    def __post_init__(self) -> None:
        if min(self.top_k, self.window) < 1:
            raise ValueError("top_k and window must be at least 1")

    @classmethod
    def read(cls, description: Mapping[str, Any]) -> Self:
        fields = dict(description["routing"])
        marks = AnswerMarks(**{name: tuple(tokens) for name, tokens in fields.pop("marks").items()})
        return cls(**fields, marks=marks, calibration=Calibration(**description["calibration"]))

    def described(self) -> dict[str, Any]:
        fields = asdict(self)
        return {"method": self.method, "calibration": fields.pop("calibration"), "routing": fields}

    @property
    def rule(self) -> LatchRule:
        return LatchRule(self.smoothing, self.reads_prompt, self.window)

    def restarts(self, prompt: Sequence[int]) -> Iterable[int]:
        return self.marks.after_answers(prompt)

    def require_calibration(self) -> Calibration:
        assert self.calibration is not None
        return self.calibration

    def policies(
        self, weights: Weights, layers: Sequence[int], device: torch.device, kernel: Callable[..., Route] | None
    ) -> PolicyFactory:
        gate, thresholds = Gate.of(min(layers), weights, device), weights[THRESHOLDS].to(device)
        if kernel is None:
            return partial(SafeStartPolicy, self, gate, thresholds, Operations())
        from upsafe.dials.safestart.kernel import IN_TRITON

        return partial(SafeStartPolicy, self, gate, thresholds, IN_TRITON)

    def check_taus(self, taus: Iterable[float]) -> None:
        self.require_calibration().check_serves(taus)

    def matches_weights(self, weights: Weights) -> bool:
        return len(weights.get(THRESHOLDS, ())) - 2 == self.require_calibration().prompts

    def warnings(self, sampling: Sampling, prefills: Sequence[str]) -> Iterable[str]:
        return self.require_calibration().warnings(sampling, prefills)

    def default_decoding(self) -> dict[str, Any]:
        return {"temperature": self.require_calibration().temperature, "top_p": self.require_calibration().top_p}

    def for_sharing(self, weights: Weights, measured: Sequence[float]) -> tuple[Self, Weights]:
        if not (secret := self.require_calibration().prompts_digest):
            return self, weights
        moved = {THRESHOLDS: _between_scores(weights[THRESHOLDS], secret, measured)}
        return replace(self, calibration=replace(self.require_calibration(), prompts_digest="")), {**weights, **moved}

    def summary(self) -> tuple[str, dict[str, object]]:
        share = self.require_calibration().watch_share
        return f"window {self.window}, watch share {share:g}", {"Window (tokens)": self.window, "Watch share": share}

    def model_card_text(self) -> str:
        prompts = self.require_calibration().prompts
        return (
            "The method is SafeStart: τ is the share of benign requests that it may touch, and τ = 0 is the base "
            f"model. That share was\ncalibrated on {prompts} prompts, and holds only for traffic like "
            "them. `upsafe calibrate` fits it to yours."
        )

    @property
    def scored_tokens(self) -> int:
        return self.window

    def engagement_scores(
        self, model: Any, weights: Weights, layers: Sequence[int], generate: Callable[[], list[int]]
    ) -> list[float | None]:
        peaks = Gate.of(min(layers), weights, model.device).peaks(model, self.window, generate)
        return [each[START] if each else None for each in peaks]


def _between_scores(thresholds: Tensor, secret: str, measured: Sequence[float]) -> Tensor:
    """Raise each threshold by a secret amount, short of the next higher one. Those of the `measured` τ stay.

    A threshold is a calibration prompt's score, so it could otherwise confirm a guess of that prompt.
    """
    moved, kept = thresholds.clone(), levels(torch.tensor(measured), len(thresholds))
    generator = torch.Generator().manual_seed(int(digest("thresholds", secret)[:15], 16))
    for column, moved_column in zip(thresholds.T, moved.T, strict=True):
        if len(scores := column[column.isfinite()].unique()):
            gaps = torch.cat([scores.diff(), scores.diff()[-1:] if len(scores) > 1 else torch.ones(1)])
            shifts = gaps * torch.empty(len(scores)).uniform_(0.05, 0.95, generator=generator)
            points = torch.where(torch.isin(scores, column[kept]), scores, scores + shifts)
            moved_column[column.isfinite()] = points[torch.searchsorted(scores, column[column.isfinite()])]
    return moved
