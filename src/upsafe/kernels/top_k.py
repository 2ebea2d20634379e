"""The end of both routing kernels: choosing each token's K experts, and writing them out."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from upsafe.model.routing import Route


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
