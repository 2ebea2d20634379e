"""Low-rank experts: each base matrix is multiplied once, and two kernels add the updates in place."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from upsafe.kernels import narrow
from upsafe.kernels.launch import Block, Share, constant, launch, precision
from upsafe.kernels.narrow import narrow_product, narrow_sizes
from upsafe.kernels.shape import ExpertShape
from upsafe.kernels.tiles import Tiles, chunk, tiles_for
from upsafe.model.layer import Route


@triton.jit  # type: ignore[untyped-decorator]
def _tile_of_tokens(
    weights_ptr: tl.tensor, experts_ptr: tl.tensor, n_tokens: tl.tensor, TOP_K: tl.constexpr, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A column of this program's tokens, and one of whether a safety expert has weight in each."""
    tokens = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    engaged = tokens < 0
    for slot in tl.static_range(TOP_K):
        weight = tl.load(weights_ptr + tokens * TOP_K + slot, mask=tokens < n_tokens, other=0.0)
        expert = tl.load(experts_ptr + tokens * TOP_K + slot, mask=tokens < n_tokens, other=0)
        engaged = engaged | ((weight > 0) & (expert > 0))
    return tokens, engaged


@triton.jit(do_not_specialize=["n_tokens"])  # type: ignore[untyped-decorator]
def shrink_kernel(
    weights_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    by_hidden_ptr: tl.tensor,
    shrunk_ptr: tl.tensor,
    n_tokens: tl.tensor,
    hidden: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    SLICES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """x·Aᵀ for the gate and the up projection: [tokens, 2 · width]."""
    tokens, engaged = _tile_of_tokens(weights_ptr, experts_ptr, n_tokens, TOP_K, TOKENS)
    if tl.max(engaged.to(tl.int32)) == 0:
        return
    ranks = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[None, :]
    shrunk = narrow_product(tokens_ptr, tokens, engaged, by_hidden_ptr, ranks, ranks < 2 * WIDTH, hidden, SLICES, DEPTH)
    tl.store(shrunk_ptr + tokens * 2 * WIDTH + ranks, shrunk, mask=engaged & (ranks < 2 * WIDTH))


@triton.jit(do_not_specialize=["n_tokens"])  # type: ignore[untyped-decorator]
def mix_kernel(
    weights_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    shrunk_ptr: tl.tensor,
    by_inner_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    mixed_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    n_tokens: tl.tensor,
    inner: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    RANK: tl.constexpr,
    COLUMNS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    TOKENS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The chosen experts' weighted activations: their sum, and their product with each one's own down factor A.

    That product sums over the inner axis, which several programs share. Each stores its part, since atomic adds
    would round differently from run to run.
    """
    tokens, engaged = _tile_of_tokens(weights_ptr, experts_ptr, n_tokens, TOP_K, TOKENS)
    if tl.max(engaged.to(tl.int32)) == 0:
        return
    down_ranks = (tl.program_id(2) * CHUNK + tl.arange(0, CHUNK))[None, :]
    part = tl.zeros((TOKENS, CHUNK), tl.float32)
    for tile in range(tl.program_id(1), tl.cdiv(inner, COLUMNS), tl.num_programs(1)):
        columns = tile * COLUMNS + tl.arange(0, COLUMNS)
        across, down = columns[None, :], columns[:, None]
        is_cell = engaged & (across < inner)
        base_gate = tl.load(gate_ptr + tokens * gate_stride + across, mask=is_cell, other=0.0)
        base_up = tl.load(up_ptr + tokens * up_stride + across, mask=is_cell, other=0.0)
        is_factor = (down_ranks < WIDTH) & (down < inner)
        down_factor = tl.load(by_inner_ptr + (2 * WIDTH + down_ranks) * inner + down, mask=is_factor, other=0.0)
        mixed = tl.zeros((TOKENS, COLUMNS), tl.float32)
        for slot in tl.static_range(TOP_K):
            weight = tl.load(weights_ptr + tokens * TOP_K + slot, mask=engaged, other=0.0)
            # The general expert is number −1 here, which owns no row of the factors.
            owner = tl.load(experts_ptr + tokens * TOP_K + slot, mask=engaged, other=0) - 1
            gate, up = base_gate.to(tl.float32), base_up.to(tl.float32)
            for start in range(0, WIDTH, CHUNK):
                ranks = start + tl.arange(0, CHUNK)
                shrunk = shrunk_ptr + tokens * 2 * WIDTH + ranks[None, :]
                is_shrunk, is_own = engaged & (ranks[None, :] < WIDTH), ranks[None, :] // RANK == owner
                shrunk_gate = tl.where(is_own, tl.load(shrunk, mask=is_shrunk, other=0.0), 0.0)
                shrunk_up = tl.where(is_own, tl.load(shrunk + WIDTH, mask=is_shrunk, other=0.0), 0.0)
                factors = by_inner_ptr + ranks[:, None] * inner + across
                is_row = (ranks[:, None] < WIDTH) & (across < inner)
                gate_factor = tl.load(factors, mask=is_row, other=0.0)
                up_factor = tl.load(factors + WIDTH * inner, mask=is_row, other=0.0)
                gate = tl.dot(shrunk_gate, gate_factor, gate, input_precision=PRECISION)
                up = tl.dot(shrunk_up, up_factor, up, input_precision=PRECISION)
            activation = tl.where(weight > 0, weight * gate * tl.sigmoid(gate) * up, 0.0)
            mixed += activation
            product = tl.dot(activation.to(down_factor.dtype), down_factor, input_precision=PRECISION)
            part += tl.where(down_ranks // RANK == owner, product, 0.0)
        tl.store(mixed_ptr + tokens * inner + across, mixed, mask=is_cell & (tl.program_id(2) == 0))
    parts = parts_ptr + (tokens * tl.num_programs(1) + tl.program_id(1)) * WIDTH
    tl.store(parts + down_ranks, part, mask=engaged & (down_ranks < WIDTH))


@triton.jit(do_not_specialize=["n_tokens", "n_parts"])  # type: ignore[untyped-decorator]
def sum_kernel(
    weights_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    shrunk_ptr: tl.tensor,
    n_tokens: tl.tensor,
    n_parts: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    TOKENS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    tokens, engaged = _tile_of_tokens(weights_ptr, experts_ptr, n_tokens, TOP_K, TOKENS)
    if tl.max(engaged.to(tl.int32)) == 0:
        return
    ranks = (tl.program_id(1) * CHUNK + tl.arange(0, CHUNK))[None, :]
    is_cell = engaged & (ranks < WIDTH)
    sums = tl.zeros((PARTS, TOKENS, CHUNK), tl.float32)
    for start in range(0, n_parts, PARTS):
        parts = (start + tl.arange(0, PARTS))[:, None, None]
        cells = parts_ptr + (tokens[None] * n_parts + parts) * WIDTH + ranks[None]
        sums += tl.load(cells, mask=is_cell[None] & (parts < n_parts), other=0.0)
    tl.store(shrunk_ptr + tokens * WIDTH + ranks, tl.sum(sums, axis=0), mask=is_cell)


@triton.jit(do_not_specialize=["n_tokens"])  # type: ignore[untyped-decorator]
def expand_kernel(
    weights_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    shrunk_ptr: tl.tensor,
    by_hidden_ptr: tl.tensor,
    output_ptr: tl.tensor,
    n_tokens: tl.tensor,
    hidden: tl.tensor,
    COLUMNS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    TOKENS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Adds the product with the down factors B."""
    tokens, engaged = _tile_of_tokens(weights_ptr, experts_ptr, n_tokens, TOP_K, TOKENS)
    if tl.max(engaged.to(tl.int32)) == 0:
        return
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    cells, is_cell = output_ptr + tokens * hidden + columns, engaged & (columns < hidden)
    output = tl.load(cells, mask=is_cell, other=0.0).to(tl.float32)
    for start in range(0, WIDTH, CHUNK):
        ranks = start + tl.arange(0, CHUNK)
        across, down = ranks[None, :], ranks[:, None]
        shrunk = tl.load(shrunk_ptr + tokens * WIDTH + across, mask=engaged & (across < WIDTH), other=0.0)
        is_factor = (down < WIDTH) & (columns < hidden)
        factor = tl.load(by_hidden_ptr + (2 * WIDTH + down) * hidden + columns, mask=is_factor, other=0.0)
        output = tl.dot(shrunk, factor, output, input_precision=PRECISION)
    tl.store(cells, output, mask=is_cell)


# Enough programs to fill any GPU. With this many tiles of tokens, the inner axis is no longer split.
_PROGRAMS = 1024

_SUMMED = {"TOKENS": 4, "CHUNK": 16, "PARTS": 64}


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
    grid = triton.cdiv(n_tokens, narrow.TOKENS), triton.cdiv(2 * width, narrow.ROWS)
    tensors = weights, experts, tokens.contiguous(), by_hidden, shrunk
    sizes = n_tokens, shape.hidden, shape.top_k, width, narrow.TOKENS, narrow.ROWS
    launch(shrink_kernel, grid, *tensors, *sizes, **narrow_sizes(by_hidden.element_size()))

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
    grid = triton.cdiv(n_tokens, _SUMMED["TOKENS"]), triton.cdiv(width, _SUMMED["CHUNK"])
    launch(sum_kernel, grid, weights, experts, parts, summed, n_tokens, n_parts, shape.top_k, width, **_SUMMED)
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
