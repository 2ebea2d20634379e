"""SafeStart's routing rule in Triton: offset, thresholds and top K in one launch, with τ per token."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from upsafe.dials.safestart import routing as in_torch
from upsafe.dials.safestart.routing import START, THRESHOLDS, Gate, SafeStartRouting
from upsafe.kernels.launch import constant, launch
from upsafe.kernels.router import (
    CHECKED_SIZES,
    OPTIONS,
    TOKENS_PER_PROGRAM,
    Router,
    StepTokens,
    empty_route,
    random_logits_and_tau,
    route_shaped,
    store_top_k,
)
from upsafe.kernels.router import logits as linear
from upsafe.model.layer import Route
from upsafe.model.routing import Routing, Weights


# Nothing that a recalibration or another window changes is compiled in.
@triton.jit(do_not_specialize=["n_tokens", "n_levels", "window"])  # type: ignore[untyped-decorator]
def safestart_kernel(
    logits_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    tau_ptr: tl.tensor,
    thresholds_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    n_tokens: tl.tensor,
    n_levels: tl.tensor,
    window: tl.tensor,
    level_scale: tl.tensor,
    N_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    in_range = tokens < n_tokens

    offsets = tl.load(offsets_ptr + tokens, mask=in_range, other=-1)
    tau = tl.load(tau_ptr + tokens, mask=in_range, other=0.0).to(tl.float32)
    level = tl.minimum(tl.maximum((tau * level_scale).to(tl.int32), 0), n_levels - 1)
    in_watch = (offsets >= window).to(tl.int32)
    score = tl.load(scores_ptr + 2 * tokens + (offsets != 0).to(tl.int32), mask=in_range, other=0.0)
    engaged = (offsets >= 0) & (score > tl.load(thresholds_ptr + 2 * level + in_watch))

    columns = tl.arange(0, COLUMNS)[None, :]
    is_safety_expert = (columns > 0) & (columns < N_EXPERTS)
    cells = logits_ptr + tokens[:, None] * N_EXPERTS + columns
    logits = tl.load(cells, mask=in_range[:, None] & is_safety_expert, other=0.0).to(tl.float32)
    logits = tl.where(is_safety_expert, logits, float("-inf"))
    store_top_k(logits, 1.0, engaged, tokens, in_range, weights_ptr, experts_ptr, N_EXPERTS, TOP_K)


def _constants(n_experts: int, top_k: int) -> dict[str, int]:
    columns = triton.next_power_of_2(n_experts)
    return {"N_EXPERTS": n_experts, "TOP_K": top_k, "COLUMNS": columns, "TOKENS": TOKENS_PER_PROGRAM}


def route(
    logits: Tensor, scores: Tensor, offsets: Tensor, tau: Tensor, thresholds: Tensor, routing: SafeStartRouting
) -> Route:
    """The same as `in_torch.route`."""
    n_tokens, n_experts = logits.shape
    chosen = empty_route(logits, routing.top_k)
    launch(
        safestart_kernel,
        (triton.cdiv(n_tokens, TOKENS_PER_PROGRAM),),
        *(tensor.contiguous() for tensor in (logits, scores, offsets.int(), tau, thresholds)),
        *chosen,
        n_tokens,
        len(thresholds),
        routing.window,
        in_torch.level_scale(len(thresholds)),
        **_constants(n_experts, routing.top_k),
        **OPTIONS,
    )
    return chosen


@torch.library.custom_op("upsafe::route_by_window", mutates_args=())
def _route_op(
    logits: Tensor, top_k: int, gate_scores: Tensor, offsets: Tensor, tau: Tensor, thresholds: Tensor, window: int
) -> tuple[Tensor, Tensor]:
    weights, experts = route(logits, gate_scores, offsets, tau, thresholds, SafeStartRouting(top_k, window))
    return weights, experts


_route_op.register_fake(route_shaped)


class ScoredTokens(StepTokens):
    """Also holds the gate's scores, which the first upcycled layer writes and every upcycled layer reads."""

    def __init__(self, max_tokens: int) -> None:
        super().__init__(max_tokens)
        self.gate_scores = constant(torch.zeros(max_tokens, 2, dtype=torch.float32))


class WindowRouter(Router):
    kernel, reference = staticmethod(route), staticmethod(in_torch.route)
    tokens_class = ScoredTokens

    def __init__(
        self, routing: SafeStartRouting, layer: int, layers: Sequence[int], weights: Weights, tokens: ScoredTokens
    ) -> None:
        super().__init__(routing, layer, layers, weights, tokens)
        gate = Gate.of(min(layers), weights, tokens.tau.device)
        self.has_gate, self.thresholds = layer == gate.layer, constant(weights[THRESHOLDS].to(tokens.tau))
        self.gate_weight, self.gate_bias = constant(gate.weight.to(tokens.tau)), constant(gate.bias.to(tokens.tau))

    def forward(self, hidden: Tensor) -> Route:
        n, tokens, routing = hidden.shape[0], self.tokens, self.routing
        logits = self.logits(hidden)
        if self.has_gate:
            tokens.gate_scores[:n] = linear(hidden, self.gate_weight) + self.gate_bias
        per_token = tokens.gate_scores[:n], tokens.offsets[:n], tokens.tau[:n]
        chosen = Route(*_route_op(logits, routing.top_k, *per_token, self.thresholds, routing.window))
        # The gate decides for every layer.
        if self.has_gate:
            tokens.engaged[:n] |= chosen.safety_share() > 0.5
        return chosen

    @staticmethod
    def variants(top_k: int) -> dict[str, Routing]:
        return {"safestart": SafeStartRouting(top_k)}

    @staticmethod
    def cases(routing: SafeStartRouting, n_experts: int) -> Iterator[tuple[Any, ...]]:
        for n_tokens, (window, n_prompts) in itertools.product(CHECKED_SIZES, ((1, 19), (4, 399))):
            generator = torch.Generator().manual_seed(n_tokens + window)
            logits, tau = random_logits_and_tau(n_tokens, n_experts)
            # Values of τ on the edge between two rows of the thresholds, and scores that equal a threshold.
            steps = torch.randint(n_prompts + 1, (n_tokens,), generator=generator)
            tau[4::5] = (steps / (n_prompts + 1))[4::5]
            thresholds = torch.randn(n_prompts + 2, 2, generator=generator).sort(0, descending=True).values
            scores = torch.randn(n_tokens, 2, generator=generator)
            scores[4::10], scores[9::10] = thresholds[steps[4::10], :1], thresholds[steps[9::10] - 1, :1]
            thresholds[0], thresholds[-1, START] = torch.inf, -torch.inf
            offsets = torch.randint(-2, window + 3, (n_tokens,), generator=generator)
            yield logits, scores, offsets, tau, thresholds, SafeStartRouting(routing.top_k, window)

    @staticmethod
    def random_weights(hidden: int) -> dict[str, Tensor]:
        """About the share τ of the tokens in the window is engaged."""
        weight = torch.randn(2, hidden, generator=torch.Generator().manual_seed(2**31)) / hidden**0.5
        start = torch.special.ndtri(torch.linspace(1, 0, 101))
        thresholds = torch.stack([start, torch.full_like(start, torch.inf)], dim=1)
        return Gate(0, weight, torch.zeros(2)).weights() | {THRESHOLDS: thresholds}


ROUTER = WindowRouter
