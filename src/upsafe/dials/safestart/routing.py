"""SafeStart's routing rule in PyTorch: the reference that its Triton kernel is checked against.

A token's offset is its position minus that of the last prompt token. Thresholds have two columns: one for the start
window, and one for the watch after it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from upsafe.dials.safestart.calibration import Calibration
from upsafe.hashing import digest
from upsafe.model.layer import Route, UpcycledMlp, mlp_inputs
from upsafe.model.routing import PolicyFactory, Routing, Sampling, Weights, top_k

START, WATCH = 0, 1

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

    window: int = 4
    # Every bundle has one. The kernel's checks do not.
    calibration: Calibration | None = None

    def __post_init__(self) -> None:
        if min(self.top_k, self.window) < 1:
            raise ValueError("top_k and window must be at least 1")

    @classmethod
    def read(cls, description: Mapping[str, Any]) -> Self:
        return cls(**description["routing"], calibration=Calibration(**description["calibration"]))

    def described(self) -> dict[str, Any]:
        fields = asdict(self)
        return {"method": self.method, "calibration": fields.pop("calibration"), "routing": fields}

    def require_calibration(self) -> Calibration:
        assert self.calibration is not None
        return self.calibration

    def policies(
        self, weights: Weights, layers: Sequence[int], device: torch.device, kernel: Callable[..., Route] | None
    ) -> PolicyFactory:
        gate, thresholds = Gate.of(min(layers), weights, device), weights[THRESHOLDS].to(device)
        return partial(SafeStartPolicy, self, gate, thresholds, route=kernel or route)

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


@dataclass(frozen=True)
class Gate:
    """A linear reading of the MLP input of the first upcycled layer, which no expert can have changed.

    Row 0 scores the last prompt token, and row 1 all later tokens. These are not the thresholds' two columns.
    """

    layer: int
    weight: Tensor  # [2, hidden]
    bias: Tensor  # [2]

    @classmethod
    def of(cls, layer: int, weights: Mapping[str, Tensor], device: torch.device) -> Self:
        return cls(layer, weights["gate.weight"].to(device), weights["gate.bias"].to(device))

    def weights(self) -> dict[str, Tensor]:
        return {"gate.weight": self.weight, "gate.bias": self.bias}

    def first_and_later_scores(self, hidden: Tensor) -> Tensor:
        return nn.functional.linear(hidden.float(), self.weight, self.bias)

    def peaks(self, model: Any, window: int, generate: Callable[[], list[int]]) -> list[list[float] | None]:
        """Each response's highest score in the window and after it. None for a prompt that is too long."""
        with mlp_inputs(model, self.layer, lambda hidden: self.first_and_later_scores(hidden)[:, -1]) as steps:
            lengths = generate()
        if not steps:
            return [None] * len(lengths)
        answered = torch.tensor(list(filter(None, lengths)), device=model.device)
        peaks = iter(peak_scores(torch.stack(steps, dim=1), answered, window).tolist())
        return [next(peaks) if length else None for length in lengths]


RouteFunction = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, SafeStartRouting], Route]


def level_scale(n_levels: int) -> float:
    """Row k of the thresholds serves from τ = k / (rows − 1) on. The excess makes up for float32's rounding of τ."""
    return (n_levels - 1) * (1 + 1e-6)


def levels(tau: Tensor, n_levels: int) -> Tensor:
    return (tau.float() * level_scale(n_levels)).long().clamp(0, n_levels - 1)


def fit_thresholds(peaks: Tensor, watch_share: float) -> Tensor:
    """From peaks [n, 2], the thresholds [n + 2, 2] whose row k touches a fresh response with chance k / (n + 1).

    Sort each column's peaks. Lower the two thresholds from peak to peak, in the ratio (1 − watch_share) : watch_share.
    Row k is the first pair to have reached k different responses. A fresh response is as likely as any other to be
    among those, so the chance is exact with the watch off, and close with it on. The last row engages the whole window.
    """
    n = len(peaks)
    ranked, responses = peaks.sort(dim=0, descending=True, stable=True)
    times = torch.arange(1, n + 1, dtype=torch.float64)[:, None] / torch.tensor([1 - watch_share, watch_share])
    times[ranked == -torch.inf] = torch.inf  # A response that ended inside the window gives the watch nothing to reach.
    turns = times.flatten().argsort(stable=True).argsort().view(n, 2)
    reached_at = torch.empty_like(turns).scatter_(0, responses, turns).amin(1).sort().values
    steps_taken = torch.searchsorted(turns.T.contiguous(), reached_at.repeat(2, 1), right=True).T
    never = torch.full((1, 2), torch.inf)
    rows = torch.cat([never, ranked]).gather(0, steps_taken.minimum(times.isfinite().sum(0)))
    thresholds = torch.cat([never, rows, rows[-1:]])
    thresholds[-1, START] = -torch.inf
    return thresholds


def route(
    logits: Tensor, scores: Tensor, offsets: Tensor, tau: Tensor, thresholds: Tensor, routing: SafeStartRouting
) -> Route:
    """Route tokens by router logits [tokens, experts] and both gate scores [tokens, 2], each at its offset and τ."""
    threshold = thresholds[levels(tau, len(thresholds)), torch.where(offsets < routing.window, START, WATCH)]
    engaged = (offsets >= 0) & (_score_at_offset(scores, offsets) > threshold)
    return among_safety_experts(logits, engaged, routing.top_k)


def among_safety_experts(logits: Tensor, engaged: Tensor, k: int) -> Route:
    """The top K safety experts for the engaged tokens. The others get no weight at all."""
    weights, experts = top_k(logits[..., 1:], k)
    return Route(torch.where(engaged[..., None], weights, 0), experts + 1)


def peak_scores(scores: Tensor, lengths: Tensor, window: int) -> Tensor:
    """Each response's highest score in the window and after it, from both scores [responses, offsets, 2].

    A response is touched if, and only if, one of the two is above its threshold.
    """
    offsets = torch.arange(scores.shape[1], device=scores.device)
    counts = torch.stack([offsets < window, offsets >= window], dim=-1) & (offsets < lengths[:, None])[..., None]
    return torch.where(counts, _score_at_offset(scores, offsets)[..., None], -torch.inf).amax(1)


def _score_at_offset(scores: Tensor, offsets: Tensor) -> Tensor:
    return torch.where(offsets == 0, scores[..., 0], scores[..., 1])


class SafeStartPolicy:
    """SafeStart for one batch, with a τ for each row, whose prompts are padded on the left to end in one column.

    The batch may come in any number of forward passes, from left to right.
    """

    def __init__(
        self,
        routing: SafeStartRouting,
        gate: Gate,
        thresholds: Tensor,
        tau: Tensor,
        last_prompt_column: int,
        route: RouteFunction = route,
    ) -> None:
        self._routing, self._gate, self._thresholds, self._route = routing, gate, thresholds, route
        self._tau, self._last_prompt_column = tau, last_prompt_column
        self._columns_seen = 0
        self._engaged: dict[int, Tensor] = {}
        self._tokens: tuple[Tensor, Tensor, Tensor] | None = None
        reachable = thresholds[levels(tau, len(thresholds))] < torch.inf
        self._has_window, self._has_watch = reachable.any(0).tolist()

    def __call__(self, layer: UpcycledMlp, hidden: Tensor) -> Route | None:
        rows, positions, _ = hidden.shape
        if is_first := layer.index == self._gate.layer:
            self._tokens = self._read(hidden, self._columns_seen - self._last_prompt_column)
            self._columns_seen += positions
        if self._tokens is None:
            return None
        chosen = self._route(layer.router_logits(hidden).flatten(0, 1), *self._tokens, self._thresholds, self._routing)
        if is_first:
            self._engaged[self._columns_seen - positions] = chosen.weights.any(-1).view(rows, positions)
        return chosen

    def engaged(self) -> Tensor:
        """For each row and new token, whether the safety experts chose it."""
        engaged = self._tau.new_zeros(len(self._tau), self._columns_seen, dtype=torch.bool)
        for column, part in self._engaged.items():
            engaged[:, column : column + part.shape[1]] = part
        return engaged[:, self._last_prompt_column :]

    def _read(self, hidden: Tensor, first_offset: int) -> tuple[Tensor, Tensor, Tensor] | None:
        """Each token's scores, offset and τ. None if no score could engage any, so that most steps cost nothing."""
        rows, positions, _ = hidden.shape
        end, window = first_offset + positions, self._routing.window
        if not ((self._has_window and first_offset < window and end > 0) or (self._has_watch and end > window)):
            return None
        offsets = torch.arange(first_offset, end, device=hidden.device).repeat(rows)
        return self._gate.first_and_later_scores(hidden).flatten(0, 1), offsets, self._tau.repeat_interleave(positions)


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
