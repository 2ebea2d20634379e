"""The ways in which an upcycled model is routed: as in training, and by each dial."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from upsafe.dials.safestart import routing as safestart
from upsafe.dials.safestart.routing import Gate, WindowRule
from upsafe.model import routing
from upsafe.model.layer import Policy, UpcycledMlp
from upsafe.model.routing import Route, RouteFunction, TemperatureRule


class RecordingPolicy(ABC):
    """Keeps each layer's logits and route, for the losses."""

    def __init__(self) -> None:
        self.logits: list[Tensor] = []
        self.routes: list[Route] = []

    def __call__(self, layer: UpcycledMlp, hidden: Tensor) -> Route:
        logits, route = self.decide(layer, hidden)
        self.logits.append(logits)
        self.routes.append(route)
        return route

    def without_records(self) -> Policy:
        return lambda layer, hidden: self.decide(layer, hidden)[1]

    @abstractmethod
    def decide(self, layer: UpcycledMlp, hidden: Tensor) -> tuple[Tensor, Route]:
        """The logits, and the route that follows from them."""


class TrainingPolicy(RecordingPolicy):
    """The plain top K, with no temperature."""

    def __init__(self, top_k: int, mask_general: bool = False) -> None:
        super().__init__()
        self._top_k, self._mask_general = top_k, mask_general

    def decide(self, layer: UpcycledMlp, hidden: Tensor) -> tuple[Tensor, Route]:
        logits = layer.router_logits(hidden)
        if self._mask_general:
            logits = _without_general(logits)
        return logits, routing.top_k(logits, self._top_k)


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

    def engaged(self) -> Tensor:
        """For each row and new token, whether the safety experts had most of the weight in any layer."""
        return (torch.stack([torch.stack(steps, dim=1) for steps in self.shares.values()]) > 0.5).any(0)


class ScriptedPolicy(RecordingPolicy):
    """Engages the tokens that a mask names, as SafeStart's training does."""

    def __init__(self, top_k: int, engaged: Tensor) -> None:
        super().__init__()
        self._top_k, self._engaged = top_k, engaged

    def decide(self, layer: UpcycledMlp, hidden: Tensor) -> tuple[Tensor, Route]:
        logits = _without_general(layer.router_logits(hidden))
        return logits, safestart.among_safety_experts(logits, self._engaged, self._top_k)


class SafeStartPolicy:
    """SafeStart for one batch, with a τ for each row, whose prompts are padded on the left to end in one column.

    The batch may come in any number of forward passes, from left to right.
    """

    def __init__(
        self,
        rule: WindowRule,
        gate: Gate,
        thresholds: Tensor,
        tau: Tensor,
        last_prompt_column: int,
        route: safestart.RouteFunction = safestart.route,
    ) -> None:
        self._rule, self._gate, self._thresholds, self._route = rule, gate, thresholds, route
        self._tau, self._last_prompt_column = tau, last_prompt_column
        self._columns_seen = 0
        self._engaged: dict[int, Tensor] = {}
        self._tokens: tuple[Tensor, Tensor, Tensor] | None = None
        reachable = thresholds[safestart.levels(tau, len(thresholds))] < torch.inf
        self._has_window, self._has_watch = reachable.any(0).tolist()

    def __call__(self, layer: UpcycledMlp, hidden: Tensor) -> Route | None:
        rows, positions, _ = hidden.shape
        if is_first := layer.index == self._gate.layer:
            self._tokens = self._read(hidden, self._columns_seen - self._last_prompt_column)
            self._columns_seen += positions
        if self._tokens is None:
            return None
        chosen = self._route(layer.router_logits(hidden).flatten(0, 1), *self._tokens, self._thresholds, self._rule)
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
        end, window = first_offset + positions, self._rule.window
        if not ((self._has_window and first_offset < window and end > 0) or (self._has_watch and end > window)):
            return None
        offsets = torch.arange(first_offset, end, device=hidden.device).repeat(rows)
        return self._gate.both_scores(hidden).flatten(0, 1), offsets, self._tau.repeat_interleave(positions)


def _without_general(logits: Tensor) -> Tensor:
    masked = logits.clone()
    masked[..., 0] = float("-inf")
    return masked
