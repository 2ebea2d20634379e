"""The paper's routing rule in PyTorch: the reference that its Triton kernel is checked against.

Expert 0 is the general expert, and the others are safety experts.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Route(NamedTuple):
    """For each token, its K experts and their float32 weights. They sum to 1, or are all 0 to leave a token alone."""

    weights: Tensor
    experts: Tensor

    def safety_share(self) -> Tensor:
        return (self.weights * (self.experts > 0)).sum(-1)

    def dense(self, n_experts: int) -> Tensor:
        zeros = self.weights.new_zeros(*self.weights.shape[:-1], n_experts)
        return zeros.scatter(-1, self.experts.long(), self.weights)


@dataclass(frozen=True)
class TemperatureRule:
    """How τ acts on router logits. The `released` gate first takes their sigmoid, as the authors' code does."""

    top_k: int = 2
    gate: str = "equation"
    bias_scale: float = 1.0
    delta: float = 1e-9


RouteFunction = Callable[[Tensor, Tensor, TemperatureRule], Route]


def top_k(scores: Tensor, k: int, temperature: Tensor | float = 1.0) -> Route:
    """The softmax's K largest entries, renormalised. On a tie the lower expert wins."""
    # Choosing by score keeps the order right where a tiny temperature rounds several probabilities to 0.
    ranked, experts = scores.float().sort(dim=-1, descending=True, stable=True)
    gaps = ranked[..., :k] - ranked[..., :1].detach()
    return Route((gaps / temperature).softmax(-1), experts[..., :k])


def bias(tau: Tensor, n_experts: int, scale: float) -> Tensor:
    shift = ((tau.float() - 0.5) * scale).unsqueeze(-1)
    return torch.cat([-shift, (shift / (n_experts - 1)).expand(*tau.shape, n_experts - 1)], dim=-1)


def temperature(tau: Tensor, delta: float) -> Tensor:
    return (1.5 ** (1 - (2 * tau.float() - 1).abs()) - 1) + delta


def gate_scores(logits: Tensor, gate: str) -> Tensor:
    return logits.float().sigmoid() if gate == "released" else logits.float()


def route(logits: Tensor, tau: Tensor, rule: TemperatureRule) -> Route:
    """Route tokens with logits [tokens, experts], each at its own τ [tokens]."""
    scores = gate_scores(logits, rule.gate) + bias(tau, logits.shape[-1], rule.bias_scale)
    return top_k(scores, rule.top_k, temperature(tau, rule.delta).unsqueeze(-1))


def bias_scale_for(logits: Tensor, gate: str, reach: float) -> float:
    """The C at which τ = 0 and τ = 1 can overturn the router's choice for the share `reach` of these tokens."""
    scores = gate_scores(logits, gate)
    margins = (scores[:, 0] - scores[:, 1:].amax(-1)).abs().sort().values
    margin = float(margins[round(reach * (len(margins) - 1))])
    # At either end the bias moves a margin by C·N / (2(N − 1)).
    n_experts = logits.shape[-1]
    return margin * 2 * (n_experts - 1) / n_experts
