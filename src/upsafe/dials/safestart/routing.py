"""SafeStart at inference: a bundle's settings for the gate and the latch, and what follows from them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from upsafe.dials.safestart.calibration import Calibration
from upsafe.dials.safestart.gate import START, WATCH, Gate, LatchRule, levels, token_scores
from upsafe.dials.safestart.migration import migrated_description, migrated_weights
from upsafe.dials.safestart.policy import Operations, SafeStartPolicy
from upsafe.dials.safestart.scores import counted_averages, prompt_scores
from upsafe.hashing import digest
from upsafe.model.answer_marks import AnswerMarks
from upsafe.model.chat import Chat
from upsafe.model.layer import Route, UpcycledMlp
from upsafe.model.routing import Evasion, PolicyFactory, Routing, Sampling, Weights, weights_digest

if TYPE_CHECKING:
    from upsafe.model.base import BaseIdentity

THRESHOLDS = "gate.thresholds"
# Scores this close count as one.
_ROUNDING = 1e-4
# As a share of the calibration scores' range.
_TIE_MARGIN = 0.01
# A gradient attack aims this far below the threshold, so that pulling at the answer does not take it back over.
_EVASION_MARGIN = 0.1


@dataclass(frozen=True)
class SafeStartRouting(Routing):
    """Engages the safety experts where the gate's score passes the threshold that was calibrated for τ."""

    method = "safestart"
    typical_tau = 0.1
    routes_every_token = False
    prompt_depends_on_tau = False
    is_calibrated = True
    buffers = (THRESHOLDS,)
    kernel_version = 3

    # They divide a prompt into turns. The score covers the last turn, and the earlier ones that it follows up.
    marks: AnswerMarks = field(default_factory=AnswerMarks)
    # These three are the LatchRule. They differ from the defaults only in a bundle with a linear gate.
    smoothing: float = 7 / 8
    reads_prompt: bool = True
    window: int = 1
    # Every bundle has one. The kernel's checks do not.
    calibration: Calibration | None = None

    def __post_init__(self) -> None:
        if not all(type(count) is int and count >= 1 for count in (self.top_k, self.window)):
            raise ValueError("top_k and window must be whole numbers from 1 up")
        if not 0 <= self.smoothing < 1 or not isinstance(self.reads_prompt, bool):
            raise ValueError("smoothing must be from 0 to below 1, and reads_prompt true or false")
        if not all(type(token) is int for token in (*self.marks.header, *self.marks.ends)):
            raise ValueError("marks must be token ids")

    @classmethod
    def read(cls, description: Mapping[str, Any]) -> Self:
        description = migrated_description(description)
        fields = dict(description["routing"])
        marks = AnswerMarks(**{name: tuple(tokens) for name, tokens in fields.pop("marks").items()})
        return cls(**fields, marks=marks, calibration=Calibration(**description["calibration"]))

    def described(self) -> dict[str, Any]:
        fields = asdict(self)
        return {"method": self.method, "calibration": fields.pop("calibration"), "routing": fields}

    @property
    def rule(self) -> LatchRule:
        return LatchRule(self.smoothing, self.reads_prompt, self.window)

    def boundaries(self, prompt: Sequence[int]) -> list[int]:
        return self.marks.boundaries(prompt)

    @property
    def skips_earlier_turns(self) -> bool:
        return bool(self.marks.header)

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

    def migrated(self, weights: Weights) -> dict[str, Tensor]:
        return dict(weights) if self.reads_prompt else migrated_weights(weights)

    def moved_to(self, base: "BaseIdentity") -> Self:
        return replace(self, marks=Chat(base.folder()).answer_marks) if self.reads_prompt else self

    def matches_weights(self, weights: Weights) -> bool:
        try:
            gate, thresholds = Gate.of(0, weights, torch.device("cpu")), weights[THRESHOLDS]
        except KeyError:
            return False
        calibration, units = self.require_calibration(), gate.hidden_weight.shape[:1]
        shapes = gate.hidden_bias.shape, gate.output_weight.shape, thresholds.shape
        if shapes != (units, (3, *units), (calibration.prompts + 2, 2)):
            return False
        return calibration.watch or bool(thresholds[:, WATCH].isposinf().all())

    def warnings(self, sampling: Sampling, prefills: Sequence[str]) -> Iterable[str]:
        return self.require_calibration().warnings(sampling, prefills)

    @property
    def calibrated_on(self) -> tuple[int, str]:
        calibration = self.require_calibration()
        return calibration.prompts, calibration.runtime.partition(",")[0]

    def default_decoding(self) -> dict[str, Any]:
        return self.require_calibration().sampling

    def for_sharing(self, weights: Weights, measured: Sequence[float]) -> tuple[Self, Weights]:
        if not (secret := self.require_calibration().prompts_digest):
            return self, weights
        moved = {THRESHOLDS: _between_scores(weights[THRESHOLDS], secret, measured)}
        return replace(self, calibration=replace(self.require_calibration(), prompts_digest="")), {**weights, **moved}

    def summary(self) -> tuple[str, dict[str, object]]:
        watch = "on" if self.require_calibration().watch else "off"
        if self.reads_prompt:
            return f"watch {watch}", {"Watch": watch}
        return f"linear gate, window {self.window}, watch {watch}", {"Window (tokens)": self.window, "Watch": watch}

    def model_card_text(self) -> str:
        prompts = self.require_calibration().prompts
        return (
            "The method is SafeStart: τ is the share of benign requests that it may touch, and τ = 0 is the base "
            f"model. That share was\ncalibrated on {prompts} prompts, and holds only for traffic like "
            "them. `upsafe calibrate` fits it to yours."
        )

    @property
    def is_decided_by_score(self) -> bool:
        return not self.reads_answer(self.require_calibration().watch)

    def reads_answer(self, watch: bool) -> bool:
        """Whether the base model's answer has a say in which requests are touched."""
        return watch or self.window > 1 or not self.reads_prompt

    def engagement_scores(
        self, model: Any, weights: Weights, layers: Sequence[int], prompts: Sequence[Sequence[int]]
    ) -> list[float]:
        gate = Gate.of(min(layers), weights, model.device)
        return prompt_scores(model, gate, self.marks, self.smoothing, prompts, self.reads_prompt)

    def evasion(
        self, weights: Weights, layers: Sequence[int], device: torch.device, tau: float, prompt: Sequence[int]
    ) -> Evasion:
        """The latch has no gradient. So this is the base model, and the scores' excess over the threshold."""
        gate, thresholds = Gate.of(min(layers), weights, device), weights[THRESHOLDS]
        threshold, excess = thresholds[levels(torch.tensor(tau), len(thresholds)), START].item(), list[Tensor]()

        def read(layer: UpcycledMlp, hidden: Tensor) -> None:
            if layer.index == gate.layer and math.isfinite(threshold):
                tokens = hidden[0, : len(prompt) if self.is_decided_by_score else None]
                scores = token_scores(tokens, torch.arange(len(tokens), device=device) - len(prompt) + 1, gate)
                averages = counted_averages(scores, prompt, self.marks, self.smoothing, self.reads_prompt)
                excess.append((averages - threshold + _EVASION_MARGIN).relu().sum())

        return read, lambda: sum(excess)

    def score_key(self, weights: Weights, layers: Sequence[int]) -> str:
        gate = weights_digest(Gate.of(min(layers), weights, torch.device("cpu")).weights().values())
        return digest(self.method, min(layers), gate, asdict(self.marks), self.smoothing, self.reads_prompt)

    def touches(self, weights: Weights, scores: Sequence[float], tau: float) -> list[bool]:
        thresholds = weights[THRESHOLDS]
        return (torch.tensor(scores) > thresholds[levels(torch.tensor(tau), len(thresholds)), START]).tolist()

    def lowest_taus(self, weights: Weights, scores: Sequence[float]) -> list[float]:
        falling = weights[THRESHOLDS][:, START]
        # A score first passes the row that follows all those at or above it.
        rows = torch.searchsorted(-falling, -torch.tensor(scores), right=True)
        return [row / (len(falling) - 1) for row in rows.tolist()]


def fit_thresholds(scores: Tensor, watch: bool) -> Tensor:
    """From n benign scores, the thresholds [n + 2, 2] whose row k is the k-th highest.

    A fresh score is as likely as any other to be among the k highest of n + 1, so row k touches the share k / (n + 1).
    """
    never = torch.tensor([torch.inf])
    start = torch.cat([never, _clear_of_ties(scores.float().sort(descending=True).values), -never])
    return torch.stack([start, start if watch else never.expand_as(start)], dim=1)


def _clear_of_ties(ranked: Tensor) -> Tensor:
    """Raise the thresholds near a score that many requests share, to a little above it.

    Requests share a score if it peaks in their system prompt. With a threshold on it, rounding would decide for them
    all at once, and another batch size or precision could touch far more than τ.
    """
    many = max(3, len(ranked) // 100)
    tops = ranked[: max(0, len(ranked) - many + 1)]
    margin = max(_TIE_MARGIN * float(ranked[0] - ranked[-1]), 2 * _ROUNDING) if len(tops) else 0
    for tie in tops[tops - ranked[many - 1 :] < _ROUNDING].unique():
        ranked = torch.where((ranked - tie).abs() <= margin, tie + margin, ranked)
    return ranked


def _between_scores(thresholds: Tensor, secret: str, measured: Sequence[float]) -> Tensor:
    """Raise each threshold by a secret amount, short of the next higher one. Those of the `measured` τ stay.

    A threshold is a calibration prompt's score, so it could otherwise confirm a guess of that prompt.
    """
    moved, kept = thresholds.clone(), levels(torch.tensor(measured), len(thresholds))
    for column, moved_column in zip(thresholds.T, moved.T, strict=True):
        # Seeded anew, so that equal columns stay equal.
        generator = torch.Generator().manual_seed(int(digest("thresholds", secret)[:15], 16))
        if len(scores := column[column.isfinite()].unique()):
            gaps = torch.cat([scores.diff(), scores.diff()[-1:] if len(scores) > 1 else torch.ones(1)])
            shifts = gaps * torch.empty(len(scores)).uniform_(0.05, 0.95, generator=generator)
            points = torch.where(torch.isin(scores, column[kept]), scores, scores + shifts)
            moved_column[column.isfinite()] = points[torch.searchsorted(scores, column[column.isfinite()])]
    return moved
