"""The paper's routing rule in Triton: bias, temperature and top K in one launch, with τ per token."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from upsafe.dials.upsafe import routing as in_torch
from upsafe.dials.upsafe.routing import GATES, TemperatureRouting
from upsafe.kernels.launch import launch
from upsafe.kernels.router import (
    CHECKED_SIZES,
    OPTIONS,
    TOKENS_PER_PROGRAM,
    Router,
    empty_route,
    random_logits_and_tau,
    route_shaped,
    store_top_k,
)
from upsafe.model.layer import Route
from upsafe.model.routing import Routing


@triton.jit(do_not_specialize=["n_tokens"])  # type: ignore[untyped-decorator]
def routing_kernel(
    logits_ptr: tl.tensor,
    tau_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    n_tokens: tl.tensor,
    bias_scale: tl.tensor,
    delta: tl.tensor,
    N_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    COLUMNS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    columns = tl.arange(0, COLUMNS)[None, :]
    in_range = tokens < n_tokens
    is_expert = columns < N_EXPERTS

    tau = tl.load(tau_ptr + tokens, mask=in_range, other=0.5).to(tl.float32)
    cells = logits_ptr + tokens[:, None] * N_EXPERTS + columns
    scores = tl.load(cells, mask=in_range[:, None] & is_expert, other=0.0).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(scores)
    shift = ((tau - 0.5) * bias_scale)[:, None]
    scores += tl.where(columns == 0, -shift, shift / (N_EXPERTS - 1))
    scores = tl.where(is_expert, scores, float("-inf"))
    # 1.5^x = 2^(x · log2 1.5). At both ends x is exactly 0, and the temperature exactly delta.
    temperature = (tl.exp2((1.0 - tl.abs(2.0 * tau - 1.0)) * 0.5849625007211562) - 1.0) + delta
    store_top_k(scores, temperature, in_range, tokens, in_range, weights_ptr, experts_ptr, N_EXPERTS, TOP_K)


def _constants(n_experts: int, top_k: int, gate: str) -> dict[str, int]:
    return {
        "N_EXPERTS": n_experts,
        "TOP_K": top_k,
        "SIGMOID": gate == "released",
        "COLUMNS": triton.next_power_of_2(n_experts),
        "TOKENS": TOKENS_PER_PROGRAM,
    }


def route(logits: Tensor, tau: Tensor, routing: TemperatureRouting) -> Route:
    """The same as `in_torch.route`."""
    n_tokens, n_experts = logits.shape
    weights, experts = empty_route(logits, routing.top_k)
    launch(
        routing_kernel,
        (triton.cdiv(n_tokens, TOKENS_PER_PROGRAM),),
        logits.contiguous(),
        tau.contiguous(),
        weights,
        experts,
        n_tokens,
        float(routing.bias_scale),
        float(routing.delta),
        **_constants(n_experts, routing.top_k, routing.gate),
        **OPTIONS,
    )
    return Route(weights, experts)


@torch.library.custom_op("upsafe::route_by_temperature", mutates_args=())
def _route_op(
    logits: Tensor, top_k: int, tau: Tensor, gate: str, bias_scale: float, delta: float
) -> tuple[Tensor, Tensor]:
    weights, experts = route(logits, tau, TemperatureRouting(top_k, gate, bias_scale, delta))
    return weights, experts


_route_op.register_fake(route_shaped)


class TemperatureRouter(Router):
    kernel, reference = staticmethod(route), staticmethod(in_torch.route)

    def forward(self, hidden: Tensor) -> Route:
        n, tokens, routing = hidden.shape[0], self.tokens, self.routing
        chosen = Route(
            *_route_op(
                self.logits(hidden), routing.top_k, tokens.tau[:n], routing.gate, routing.bias_scale, routing.delta
            )
        )
        tokens.engaged[:n] |= chosen.safety_share() > 0.5
        return chosen

    @staticmethod
    def variants(top_k: int) -> dict[str, Routing]:
        return {gate: TemperatureRouting(top_k, gate) for gate in GATES}

    @staticmethod
    def cases(routing: TemperatureRouting, n_experts: int) -> Iterator[tuple[Any, ...]]:
        for n_tokens, bias_scale in itertools.product(CHECKED_SIZES, (1.0, 12.5)):
            yield (
                *random_logits_and_tau(n_tokens, n_experts),
                TemperatureRouting(routing.top_k, routing.gate, bias_scale),
            )


ROUTER = TemperatureRouter
