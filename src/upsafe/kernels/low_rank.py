"""Low-rank experts: each base matrix is multiplied once, by its owner, and two ops add the updates.

The down projection is linear, so the experts are mixed before it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import triton
from torch import Tensor, nn

from upsafe.kernels.block import Block, Share, constant
from upsafe.kernels.launch import launch, precision
from upsafe.kernels.low_rank_kernels import expand_kernel, mix_kernel, shrink_kernel, sum_kernel
from upsafe.kernels.shape import ExpertShape
from upsafe.kernels.tiles import Tiles, chunk, tiles_for
from upsafe.model.routing import Route

# Enough to fill any card. With as many tiles of tokens, none is split along the inner axis.
_PROGRAMS = 1024
_SUMMED_AT_ONCE = 16


class LowRankExperts(nn.Module):
    def __init__(self, experts: Sequence[Mapping[str, Tensor]], like: Tensor, share: Share) -> None:
        super().__init__()

        def side_by_side(matrix: str, factor: str) -> Tensor:
            factors = [expert[f"{matrix}_proj.lora_{factor}.weight"] for expert in experts]
            return torch.cat([each if factor == "A" else each.T for each in factors])

        self.rank = len(experts[0]["gate_proj.lora_A.weight"])
        by_hidden = torch.stack([side_by_side("gate", "A"), side_by_side("up", "A"), side_by_side("down", "B")])
        by_inner = torch.stack([side_by_side("gate", "B"), side_by_side("up", "B"), side_by_side("down", "A")])
        self.by_hidden, self.by_inner = constant(by_hidden.to(like)), constant(share.of(by_inner, 2).to(like))

    def forward(self, tokens: Tensor, route: Route, block: Block) -> Tensor:
        gate, up, activations = block.up(tokens)
        factors = self.by_hidden, self.by_inner, self.rank
        shrunk = _mix(route.weights, route.experts, tokens, gate, up, *factors, activations)
        output = block.down(activations)
        _add_down_update(route.weights, route.experts, shrunk, *factors, output)
        return output


@torch.library.custom_op("upsafe::mix_low_rank", mutates_args=("activations",))
def _mix(
    weights: Tensor,
    experts: Tensor,
    tokens: Tensor,
    gate: Tensor,
    up: Tensor,
    by_hidden: Tensor,
    by_inner: Tensor,
    rank: int,
    activations: Tensor,
) -> Tensor:
    """Puts the engaged tokens' mixtures in place of their activations, and returns the down update before B."""
    shape, n_tokens = _shape(weights, by_hidden, by_inner, rank), len(tokens)
    tiles, width = tiles_for(shape, n_tokens), shape.width
    constants, n_tiles = _constants(shape, tiles), triton.cdiv(n_tokens, tiles.tokens)

    shrunk = tokens.new_empty(n_tokens, 2 * width)
    grid = n_tiles, triton.cdiv(2 * width, chunk(shape))
    tensors = weights, experts, tokens.contiguous(), by_hidden, shrunk
    launch(shrink_kernel, grid, *tensors, n_tokens, shape.hidden, tiles.depth, **constants)

    n_parts = min(triton.cdiv(_PROGRAMS, n_tiles), tiles.splits, triton.cdiv(shape.inner, tiles.columns))
    parts = weights.new_empty(n_tokens, n_parts, width)
    launch(
        mix_kernel,
        (n_tiles, n_parts, triton.cdiv(width, chunk(shape))),
        *(weights, experts, shrunk, by_inner, gate, up, activations, parts),
        *(n_tokens, shape.inner, gate.stride(0), up.stride(0), rank, tiles.columns),
        **constants,
    )

    summed = tokens.new_empty(n_tokens, width)
    grid = triton.cdiv(n_tokens, _SUMMED_AT_ONCE), triton.cdiv(width, _SUMMED_AT_ONCE)
    sizes = shape.top_k, width, _SUMMED_AT_ONCE, _SUMMED_AT_ONCE
    launch(sum_kernel, grid, weights, experts, parts, summed, n_tokens, n_parts, *sizes)
    return summed


@_mix.register_fake
def _shaped_like_the_update(
    weights: Tensor, experts: Tensor, tokens: Tensor, gate: Tensor, up: Tensor, by_hidden: Tensor, *_: Any
) -> Tensor:
    return tokens.new_empty(tokens.shape[0], by_hidden.shape[1])


@torch.library.custom_op("upsafe::add_down_update", mutates_args=("output",))
def _add_down_update(
    weights: Tensor, experts: Tensor, shrunk: Tensor, by_hidden: Tensor, by_inner: Tensor, rank: int, output: Tensor
) -> None:
    shape, n_tokens = _shape(weights, by_hidden, by_inner, rank), len(output)
    tiles = tiles_for(shape, n_tokens)
    grid = triton.cdiv(n_tokens, tiles.tokens), triton.cdiv(shape.hidden, tiles.columns)
    tensors = weights, experts, shrunk, by_hidden, output
    launch(expand_kernel, grid, *tensors, n_tokens, shape.hidden, tiles.columns, **_constants(shape, tiles))


def _shape(weights: Tensor, by_hidden: Tensor, by_inner: Tensor, rank: int) -> ExpertShape:
    (_, width, hidden), dtype = by_hidden.shape, str(by_hidden.dtype).removeprefix("torch.")
    return ExpertShape(hidden, by_inner.shape[2], width // rank + 1, weights.shape[1], rank, dtype)


def _constants(shape: ExpertShape, tiles: Tiles) -> dict[str, Any]:
    sizes = {"TOP_K": shape.top_k, "WIDTH": shape.width, "CHUNK": chunk(shape), "TOKENS": tiles.tokens}
    return {**sizes, "PRECISION": precision(shape.dtype), **tiles.options}
