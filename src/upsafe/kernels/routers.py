"""Routing inside a compiled graph, as vLLM needs it: each token's τ and offset, and the kernels as custom ops."""

from typing import Any

import torch
from torch import Tensor, nn

from upsafe.kernels import routing, safestart
from upsafe.kernels.block import constant
from upsafe.kernels.logits import logits
from upsafe.kernels.top_k import empty_route
from upsafe.model.routing import Route, TemperatureRule
from upsafe.model.safestart import Gate, WindowRule


@torch.library.custom_op("upsafe::route_by_temperature", mutates_args=())
def _by_temperature(
    scores: Tensor, top_k: int, tau: Tensor, gate: str, bias_scale: float, delta: float
) -> tuple[Tensor, Tensor]:
    weights, experts = routing.route(scores, tau, TemperatureRule(top_k, gate, bias_scale, delta))
    return weights, experts


@torch.library.custom_op("upsafe::route_by_window", mutates_args=())
def _by_window(
    scores: Tensor, top_k: int, gate_scores: Tensor, offsets: Tensor, tau: Tensor, thresholds: Tensor, window: int
) -> tuple[Tensor, Tensor]:
    weights, experts = safestart.route(scores, gate_scores, offsets, tau, thresholds, WindowRule(top_k, window))
    return weights, experts


@_by_temperature.register_fake
@_by_window.register_fake
def _shaped_like_a_route(scores: Tensor, top_k: int, *_: Any) -> tuple[Tensor, Tensor]:
    weights, experts = empty_route(scores, top_k)
    return weights, experts


class StepTokens(nn.Module):
    """What routing knows of each token of a step. A CUDA graph replays addresses, so these only change in place."""

    def __init__(self, max_tokens: int) -> None:
        super().__init__()
        self.tau = constant(torch.zeros(max_tokens, dtype=torch.float32))
        self.offsets = constant(torch.zeros(max_tokens, dtype=torch.int32))
        self.gate_scores = constant(torch.zeros(max_tokens, 2, dtype=torch.float32))
        self.engaged = constant(torch.zeros(max_tokens, dtype=torch.bool))


class Router(nn.Module):
    """One layer's, on the device of `tokens`."""

    def __init__(
        self,
        rule: TemperatureRule | WindowRule,
        layer: int,
        matrix: Tensor,
        calibrated: tuple[Gate, Tensor] | None,
        tokens: StepTokens,
    ) -> None:
        super().__init__()
        self.rule, self.matrix, self.tokens = rule, constant(matrix.to(tokens.tau)), tokens
        if calibrated:
            gate, thresholds = calibrated
            self.has_gate, self.thresholds = layer == gate.layer, constant(thresholds.to(tokens.tau))
            self.gate_weight, self.gate_bias = constant(gate.weight.to(tokens.tau)), constant(gate.bias.to(tokens.tau))

    def logits(self, hidden: Tensor) -> Tensor:
        scores: Tensor = logits(hidden, self.matrix)
        return scores

    def forward(self, hidden: Tensor) -> Route:
        n, tokens, rule, scores = hidden.shape[0], self.tokens, self.rule, self.logits(hidden)
        if isinstance(rule, WindowRule):
            if self.has_gate:
                tokens.gate_scores[:n] = logits(hidden, self.gate_weight) + self.gate_bias
            per_token = tokens.gate_scores[:n], tokens.offsets[:n], tokens.tau[:n]
            route = Route(*_by_window(scores, rule.top_k, *per_token, self.thresholds, rule.window))
        else:
            route = Route(*_by_temperature(scores, rule.top_k, tokens.tau[:n], rule.gate, rule.bias_scale, rule.delta))
        # The gate decides for every layer.
        if isinstance(rule, TemperatureRule) or self.has_gate:
            tokens.engaged[:n] |= route.safety_share() > 0.5
        return route
