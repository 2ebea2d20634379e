"""The paper's routing rule in PyTorch: the reference that its Triton kernel is checked against."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from upsafe.errors import UserError
from upsafe.model.layer import Route, UpcycledMlp
from upsafe.model.routing import PolicyFactory, Routing, Weights, top_k

GATES = ("equation", "released")


@dataclass(frozen=True)
class TemperatureRouting(Routing):
    """How τ acts on router logits. The `released` gate first takes their sigmoid, as the authors' code does."""

    method = "upsafe"

    gate: str = "equation"
    bias_scale: float = 1.0
    delta: float = 1e-9

    def __post_init__(self) -> None:
        if self.gate not in GATES:
            raise UserError(f"unknown gate '{self.gate}'")

    def policies(
        self, weights: Weights, layers: Sequence[int], device: torch.device, kernel: Callable[..., Route] | None
    ) -> PolicyFactory:
        return lambda tau, _: TemperaturePolicy(self, tau, kernel or route)

    def summary(self) -> tuple[str, dict[str, object]]:
        return f"gate {self.gate}, C = {self.bias_scale:.2f}", {"Gate": self.gate, "C": self.bias_scale}

    def model_card_text(self) -> str:
        return (
            "The routing is that of UpSafe°C (Sun et al., arXiv 2510.02194). "
            "Even τ = 0 can change the base model's answers."
        )


RouteFunction = Callable[[Tensor, Tensor, TemperatureRouting], Route]


def bias(tau: Tensor, n_experts: int, scale: float) -> Tensor:
    shift = ((tau.float() - 0.5) * scale).unsqueeze(-1)
    return torch.cat([-shift, (shift / (n_experts - 1)).expand(*tau.shape, n_experts - 1)], dim=-1)


def temperature(tau: Tensor, delta: float) -> Tensor:
    return (1.5 ** (1 - (2 * tau.float() - 1).abs()) - 1) + delta


def gate_scores(logits: Tensor, gate: str) -> Tensor:
    return logits.float().sigmoid() if gate == "released" else logits.float()


def route(logits: Tensor, tau: Tensor, routing: TemperatureRouting) -> Route:
    """Route tokens with logits [tokens, experts], each at its own τ [tokens]."""
    scores = gate_scores(logits, routing.gate) + bias(tau, logits.shape[-1], routing.bias_scale)
    return top_k(scores, routing.top_k, temperature(tau, routing.delta).unsqueeze(-1))


def bias_scale_for(logits: Tensor, gate: str, reach: float) -> float:
    """The C at which τ = 0 and τ = 1 can overturn the router's choice for the share `reach` of these tokens."""
    scores = gate_scores(logits, gate)
    margins = (scores[:, 0] - scores[:, 1:].amax(-1)).abs().sort().values
    margin = float(margins[round(reach * (len(margins) - 1))])
    # At either end the bias moves a margin by C·N / (2(N − 1)).
    n_experts = logits.shape[-1]
    return margin * 2 * (n_experts - 1) / n_experts


class TemperaturePolicy:
    """The safety temperature, with one τ for each row of the batch.

    `shares` keeps, by layer and for each forward pass, the safety experts' weight at each row's last position:
    the one that chooses the next token.
    """

    def __init__(self, routing: TemperatureRouting, tau: Tensor, route: RouteFunction = route) -> None:
        self._routing, self._tau, self._route = routing, tau, route
        self.shares: dict[int, list[Tensor]] = {}
        self.scores: Tensor | None = None

    def __call__(self, layer: UpcycledMlp, hidden: Tensor) -> Route:
        rows, positions, _ = hidden.shape
        tau = self._tau.repeat_interleave(positions)
        chosen = self._route(layer.router_logits(hidden).flatten(0, 1), tau, self._routing)
        last = Route(*(part.reshape(rows, positions, -1)[:, -1] for part in chosen))
        self.shares.setdefault(layer.index, []).append(last.safety_share())
        return chosen

    def engaged(self) -> Tensor:
        """For each row and new token, whether the safety experts had most of the weight in any layer."""
        return (torch.stack([torch.stack(steps, dim=1) for steps in self.shares.values()]) > 0.5).any(0)

    def last_engaged(self) -> Tensor:
        return (torch.stack([steps[-1] for steps in self.shares.values()]) > 0.5).any(0)
