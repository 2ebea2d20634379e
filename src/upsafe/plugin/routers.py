"""Routing inside vLLM's compiled graph: each token's τ and offset, and the project's kernels as custom ops."""

from typing import Any

import torch
from torch import Tensor, nn

from upsafe.kernels import routing, safestart
from upsafe.model.routing import TemperatureRule
from upsafe.model.safestart import Gate, WindowRule


@torch.library.custom_op("upsafe::weights_by_temperature", mutates_args=())
def _by_temperature(logits: Tensor, tau: Tensor, top_k: int, gate: str, bias_scale: float, delta: float) -> Tensor:
    return routing.route(logits, tau, TemperatureRule(top_k, gate, bias_scale, delta)).dense(logits.shape[1])


@torch.library.custom_op("upsafe::weights_by_window", mutates_args=())
def _by_window(
    logits: Tensor, scores: Tensor, offsets: Tensor, tau: Tensor, thresholds: Tensor, top_k: int, window: int
) -> Tensor:
    return safestart.route(logits, scores, offsets, tau, thresholds, WindowRule(top_k, window)).dense(logits.shape[1])


@_by_temperature.register_fake
@_by_window.register_fake
def _shaped_like_logits(logits: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(logits)


class StepTokens(nn.Module):
    """What routing knows of each token of a step. A CUDA graph replays addresses, so these only change in place."""

    def __init__(self, max_tokens: int) -> None:
        super().__init__()
        self.tau = constant(torch.zeros(max_tokens, dtype=torch.float32))
        self.offsets = constant(torch.zeros(max_tokens, dtype=torch.int32))
        self.gate_scores = constant(torch.zeros(max_tokens, 2, dtype=torch.float32))
        self.engaged = constant(torch.zeros(max_tokens, dtype=torch.bool))


class Router(nn.Module):
    """One layer's weights [tokens, experts]. A row sums to 1, or is all 0 for a token that SafeStart leaves alone."""

    def __init__(
        self,
        rule: TemperatureRule | WindowRule,
        layer: int,
        matrix: Tensor,
        calibrated: tuple[Gate, Tensor] | None,
        tokens: StepTokens,
    ) -> None:
        super().__init__()
        self.rule, self.matrix, self.tokens = rule, constant(matrix.float()), tokens
        if calibrated:
            gate, thresholds = calibrated
            self.has_gate, self.thresholds = layer == gate.layer, constant(thresholds)
            self.gate_weight, self.gate_bias = constant(gate.weight), constant(gate.bias)

    def forward(self, hidden: Tensor) -> Tensor:
        n, tokens, rule, hidden = hidden.shape[0], self.tokens, self.rule, hidden.float()
        logits = nn.functional.linear(hidden, self.matrix)
        weights: Tensor
        if isinstance(rule, WindowRule):
            if self.has_gate:
                tokens.gate_scores[:n] = nn.functional.linear(hidden, self.gate_weight, self.gate_bias)
            per_token = tokens.gate_scores[:n], tokens.offsets[:n], tokens.tau[:n]
            weights = _by_window(logits, *per_token, self.thresholds, rule.top_k, rule.window)
        else:
            weights = _by_temperature(logits, tokens.tau[:n], rule.top_k, rule.gate, rule.bias_scale, rule.delta)
        tokens.engaged[:n] |= weights[:, 1:].sum(-1) > 0.5
        return weights


def constant(tensor: Tensor) -> Tensor:
    """A buffer on the model's device, which vLLM's loader does not look for in the base model's files."""
    return nn.Buffer(tensor.to(torch.get_default_device()).contiguous(), persistent=False)
