"""What the dials' routing kernels share: router logits, the top K, and routing inside a compiled graph."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from upsafe.dials.safestart.routing import Gate, WindowRule
from upsafe.kernels.launch import constant, launch
from upsafe.model.routing import Route, TemperatureRule


@triton.jit  # type: ignore[untyped-decorator]
def store_top_k(
    scores: tl.tensor,
    temperature: tl.tensor,
    is_routed: tl.tensor,
    tokens: tl.tensor,
    in_range: tl.tensor,
    weights_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    N_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    """`scores` is a tile of tokens by columns, with −∞ in every column that may not be chosen."""
    columns = tl.arange(0, scores.shape[1])[None, :]
    highest = tl.max(scores, axis=1)
    weights = tl.zeros(scores.shape, tl.float32)
    experts = tl.zeros(scores.shape, tl.int32)
    for slot in tl.static_range(TOP_K):
        best = tl.max(scores, axis=1)
        # On a tie the lower expert wins, as in the reference.
        expert = tl.min(tl.where(scores == best[:, None], columns, N_EXPERTS - 1), axis=1)[:, None]
        weights = tl.where(columns == slot, tl.exp((best - highest) / temperature)[:, None], weights)
        experts = tl.where(columns == slot, expert, experts)
        scores = tl.where(columns == expert, float("-inf"), scores)

    slots = tokens[:, None] * TOP_K + columns
    is_slot = in_range[:, None] & (columns < TOP_K)
    weights = tl.where(is_routed[:, None], weights / tl.sum(weights, axis=1)[:, None], 0.0)
    tl.store(weights_ptr + slots, weights, mask=is_slot)
    tl.store(experts_ptr + slots, experts, mask=is_slot)


def empty_route(logits: Tensor, top_k: int) -> Route:
    return Route(*(logits.new_empty((logits.shape[0], top_k), dtype=dtype) for dtype in (torch.float32, torch.int32)))


_TOKENS, _ROWS, _DEPTH = 4, 4, 512


@triton.jit(do_not_specialize=["n_tokens", "n_rows"])  # type: ignore[untyped-decorator]
def logits_kernel(
    tokens_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    n_tokens: tl.tensor,
    n_rows: tl.tensor,
    hidden: tl.tensor,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tokens = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None, None]
    rows = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[None, :, None]
    products = tl.zeros((TOKENS, ROWS, DEPTH), tl.float32)
    for start in range(0, hidden, DEPTH):
        steps = (start + tl.arange(0, DEPTH))[None, None, :]
        values = tl.load(tokens_ptr + tokens * hidden + steps, mask=(tokens < n_tokens) & (steps < hidden), other=0.0)
        matrix = tl.load(matrix_ptr + rows * hidden + steps, mask=(rows < n_rows) & (steps < hidden), other=0.0)
        products += values.to(tl.float32) * matrix
    is_cell = (tokens < n_tokens) & (rows < n_rows)
    tl.store(logits_ptr + tokens * n_rows + rows, tl.sum(products, axis=2, keep_dims=True), mask=is_cell)


@torch.library.custom_op("upsafe::logits", mutates_args=())
def logits(tokens: Tensor, matrix: Tensor) -> Tensor:
    """`linear(tokens.float(), matrix)`, for a float32 matrix of a few rows."""
    result: Tensor = _empty_logits(tokens, matrix)
    grid = triton.cdiv(len(tokens), _TOKENS), triton.cdiv(len(matrix), _ROWS)
    tensors = tokens.contiguous(), matrix.contiguous(), result
    launch(logits_kernel, grid, *tensors, len(tokens), *matrix.shape, _TOKENS, _ROWS, _DEPTH, num_warps=8)
    return result


@logits.register_fake
def _empty_logits(tokens: Tensor, matrix: Tensor) -> Tensor:
    return matrix.new_empty(tokens.shape[0], matrix.shape[0])


@torch.library.custom_op("upsafe::route_by_temperature", mutates_args=())
def _by_temperature(
    scores: Tensor, top_k: int, tau: Tensor, gate: str, bias_scale: float, delta: float
) -> tuple[Tensor, Tensor]:
    from upsafe.dials.upsafe import kernel as routing

    weights, experts = routing.route(scores, tau, TemperatureRule(top_k, gate, bias_scale, delta))
    return weights, experts


@torch.library.custom_op("upsafe::route_by_window", mutates_args=())
def _by_window(
    scores: Tensor, top_k: int, gate_scores: Tensor, offsets: Tensor, tau: Tensor, thresholds: Tensor, window: int
) -> tuple[Tensor, Tensor]:
    from upsafe.dials.safestart import kernel as safestart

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
