"""SafeStart's routing through one batch's generation with transformers."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from upsafe.dials.safestart.gate import FRESH_STATE, TURN_PEAK, WATCH, Gate, Tokens, gate_states, is_engaged, levels
from upsafe.model.layer import Route, UpcycledMlp
from upsafe.model.routing import top_k

if TYPE_CHECKING:
    from upsafe.dials.safestart.routing import SafeStartRouting


def among_safety_experts(logits: Tensor, engaged: Tensor, k: int) -> Route:
    """The top K safety experts for the engaged tokens. The others get no weight at all."""
    weights, experts = top_k(logits[..., 1:], k)
    return Route(torch.where(engaged[..., None], weights, 0), experts + 1)


def route_engaged(hidden: Tensor, router: Tensor, engaged: Tensor, k: int) -> Route:
    with torch.autocast(hidden.device.type, enabled=False):
        return among_safety_experts(torch.nn.functional.linear(hidden.float(), router), engaged, k)


class Operations(NamedTuple):
    """The two steps of routing, in PyTorch by default. The Triton kernels take the same arguments."""

    gate_states: Callable[..., Tensor] = gate_states
    route_engaged: Callable[..., Route] = route_engaged


class SafeStartPolicy:
    """The batch may come in any number of forward passes, from left to right."""

    def __init__(
        self,
        routing: "SafeStartRouting",
        gate: Gate,
        thresholds: Tensor,
        operations: Operations,
        tau: Tensor,
        prompts: Sequence[Sequence[int]],
    ) -> None:
        self._routing, self._gate, self._thresholds, self._operations = routing, gate, thresholds, operations
        self._tau, self._width = tau, max(map(len, prompts))
        # Beginning afresh at a prompt's first token drops whatever the padding scored.
        self._firsts = torch.tensor([[self._width - len(prompt)] for prompt in prompts], device=tau.device)
        padded = [[0] * (self._width - len(prompt)) + routing.boundaries(prompt) for prompt in prompts]
        self._boundaries = torch.tensor(padded, dtype=torch.int8, device=tau.device)
        self._fresh = torch.tensor(FRESH_STATE, device=tau.device)
        self._state = self._fresh.expand(len(prompts), -1)
        is_watched = (thresholds[levels(tau, len(thresholds)), WATCH] < torch.inf).any()
        # No latch can close from this offset on, so the gate need not be computed there.
        self._decided_at = torch.inf if is_watched else routing.window
        self._columns_seen, self._any_engaged = 0, False
        self._engaged: list[Tensor] = []
        self.scores: Tensor | None = None

    def __call__(self, layer: UpcycledMlp, hidden: Tensor) -> Route | None:
        if layer.index == self._gate.layer:
            self._decide(hidden)
        if not self._any_engaged:
            return None
        engaged = self._engaged[-1].flatten()
        return self._operations.route_engaged(hidden.flatten(0, 1), layer.router, engaged, self._routing.top_k)

    def engaged(self) -> Tensor:
        """For each row and new token, whether the safety experts chose it."""
        return torch.cat(self._engaged, dim=1)[:, self._width - 1 :]

    def last_engaged(self) -> Tensor:
        return self._engaged[-1][:, -1]

    def _decide(self, hidden: Tensor) -> None:
        rows, positions, _ = hidden.shape
        first, self._columns_seen = self._columns_seen, self._columns_seen + positions
        if (first_offset := first - self._width + 1) >= self._decided_at:
            self._engaged.append(is_engaged(self._state)[:, None].expand(rows, positions))
            return
        boundaries = torch.nn.functional.pad(self._boundaries[:, first:], (0, positions))[:, :positions]
        begins = torch.arange(first, first + positions, device=hidden.device) == self._firsts
        carry = torch.where(begins[..., None], self._fresh, self._state[:, None])
        begins[:, 0] = True
        offsets = torch.arange(first_offset, first_offset + positions, device=hidden.device).expand(rows, positions)
        tokens = Tokens(offsets, self._tau[:, None].expand(rows, positions), begins, carry, boundaries)
        states = self._operations.gate_states(hidden, self._gate, tokens, self._thresholds, self._routing.rule)
        self._state = states[:, -1]
        if 0 <= -first_offset < positions:
            self.scores = states[:, -first_offset, TURN_PEAK]
        self._engaged.append(is_engaged(states))
        self._any_engaged = bool(self._engaged[-1].any())
