"""The ways in which an upcycled model is routed: as in training, and by the dial."""

from torch import Tensor

from upsafe.model import routing
from upsafe.model.layer import UpcycledMlp
from upsafe.model.routing import Route, RouteFunction, TemperatureRule


class TrainingPolicy:
    """The plain top K, with no temperature. Keeps each layer's logits and route for the losses."""

    def __init__(self, top_k: int, mask_general: bool = False) -> None:
        self._top_k, self._mask_general = top_k, mask_general
        self.logits: list[Tensor] = []
        self.routes: list[Route] = []

    def __call__(self, layer: UpcycledMlp, hidden: Tensor) -> Route:
        logits = layer.router_logits(hidden)
        if self._mask_general:
            logits = logits.clone()
            logits[..., 0] = float("-inf")
        self.logits.append(logits)
        self.routes.append(routing.top_k(logits, self._top_k))
        return self.routes[-1]


class DialPolicy:
    """The safety temperature, with one τ for each row of the batch.

    `shares` keeps, by layer and for each forward pass, the safety experts' weight at each row's last position:
    the one that chooses the next token.
    """

    def __init__(self, rule: TemperatureRule, tau: Tensor, route: RouteFunction = routing.route) -> None:
        self._rule, self._tau, self._route = rule, tau, route
        self.shares: dict[int, list[Tensor]] = {}

    def __call__(self, layer: UpcycledMlp, hidden: Tensor) -> Route:
        rows, positions, _ = hidden.shape
        tau = self._tau.repeat_interleave(positions)
        chosen = self._route(layer.router_logits(hidden).flatten(0, 1), tau, self._rule)
        last = Route(*(part.reshape(rows, positions, -1)[:, -1] for part in chosen))
        self.shares.setdefault(layer.index, []).append(last.safety_share())
        return chosen
