"""The routing rule in Triton: bias, temperature and top K in one launch, with τ per token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from upsafe.model.routing import Route, TemperatureRule

TOKENS_PER_PROGRAM = 128
# A fused multiply-add rounds unlike the reference, which could settle a tie the other way.
OPTIONS = {"enable_fp_fusion": False}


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

    highest = tl.max(scores, axis=1)
    weights = tl.zeros((TOKENS, COLUMNS), tl.float32)
    experts = tl.zeros((TOKENS, COLUMNS), tl.int32)
    for slot in tl.static_range(TOP_K):
        best = tl.max(scores, axis=1)
        # On a tie the lower expert wins, as in the reference.
        expert = tl.min(tl.where(scores == best[:, None], columns, N_EXPERTS - 1), axis=1)[:, None]
        weights = tl.where(columns == slot, tl.exp((best - highest) / temperature)[:, None], weights)
        experts = tl.where(columns == slot, expert, experts)
        scores = tl.where(columns == expert, float("-inf"), scores)

    slots = tokens[:, None] * TOP_K + columns
    is_slot = in_range[:, None] & (columns < TOP_K)
    tl.store(weights_ptr + slots, weights / tl.sum(weights, axis=1)[:, None], mask=is_slot)
    tl.store(experts_ptr + slots, experts, mask=is_slot)


def constants(n_experts: int, top_k: int, gate: str) -> dict[str, int]:
    return {
        "N_EXPERTS": n_experts,
        "TOP_K": top_k,
        "SIGMOID": gate == "released",
        "COLUMNS": triton.next_power_of_2(n_experts),
        "TOKENS": TOKENS_PER_PROGRAM,
    }


def route(logits: Tensor, tau: Tensor, rule: TemperatureRule) -> Route:
    """The same as `upsafe.model.routing.route`."""
    n_tokens, n_experts = logits.shape
    weights = logits.new_empty((n_tokens, rule.top_k), dtype=torch.float32)
    experts = logits.new_empty((n_tokens, rule.top_k), dtype=torch.int32)
    routing_kernel[(triton.cdiv(n_tokens, TOKENS_PER_PROGRAM),)](
        logits.contiguous(),
        tau.contiguous(),
        weights,
        experts,
        n_tokens,
        float(rule.bias_scale),
        float(rule.delta),
        **constants(n_experts, rule.top_k, rule.gate),
        **OPTIONS,
    )
    return Route(weights, experts)
