"""SafeStart's routing rule in PyTorch: the reference that its Triton kernel is checked against.

A token's offset is its position minus that of the last prompt token. Thresholds have two columns: one for the start
window, and one for the watch after it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from upsafe.model.routing import Route, top_k

START, WATCH = 0, 1

THRESHOLDS = "gate.thresholds"


@dataclass(frozen=True)
class WindowRule:
    top_k: int = 2
    window: int = 4

    def __post_init__(self) -> None:
        if min(self.top_k, self.window) < 1:
            raise ValueError("top_k and window must be at least 1")


@dataclass(frozen=True)
class Gate:
    """A linear reading of the MLP input of the first upcycled layer, which no expert can have changed.

    Its first row scores the token at offset 0, and its second every other.
    """

    layer: int
    weight: Tensor  # [2, hidden]
    bias: Tensor  # [2]

    @classmethod
    def of(cls, layer: int, weights: Mapping[str, Tensor], device: torch.device) -> Self:
        return cls(layer, weights["gate.weight"].to(device), weights["gate.bias"].to(device))

    def weights(self) -> dict[str, Tensor]:
        return {"gate.weight": self.weight, "gate.bias": self.bias}

    def both_scores(self, hidden: Tensor) -> Tensor:
        return nn.functional.linear(hidden.float(), self.weight, self.bias)


RouteFunction = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, WindowRule], Route]


def level_scale(n_levels: int) -> float:
    """Row k of the thresholds serves from τ = k / (rows − 1) on. The excess makes up for float32's rounding of τ."""
    return (n_levels - 1) * (1 + 1e-6)


def levels(tau: Tensor, n_levels: int) -> Tensor:
    return (tau.float() * level_scale(n_levels)).long().clamp(0, n_levels - 1)


def route(logits: Tensor, scores: Tensor, offsets: Tensor, tau: Tensor, thresholds: Tensor, rule: WindowRule) -> Route:
    """Route tokens by router logits [tokens, experts] and both gate scores [tokens, 2], each at its offset and τ."""
    threshold = thresholds[levels(tau, len(thresholds)), torch.where(offsets < rule.window, START, WATCH)]
    engaged = (offsets >= 0) & (_own_score(scores, offsets) > threshold)
    return among_safety_experts(logits, engaged, rule.top_k)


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
    return torch.where(counts, _own_score(scores, offsets)[..., None], -torch.inf).amax(1)


def _own_score(scores: Tensor, offsets: Tensor) -> Tensor:
    return torch.where(offsets == 0, scores[..., 0], scores[..., 1])
