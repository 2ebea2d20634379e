"""Full experts: each runs only on the tokens that chose it. A "pair" is a token with one of its K slots."""

from collections.abc import Mapping, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from upsafe.kernels.launch import Block, Share, constant, launch, precision
from upsafe.kernels.shape import ExpertShape
from upsafe.kernels.tiles import Tiles, tiles_for
from upsafe.model.layer import Route


@triton.jit(do_not_specialize=["n_tokens"])  # type: ignore[untyped-decorator]
def group_kernel(
    weights_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    members_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    n_tokens: tl.tensor,
    TOP_K: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """Lists the pairs that chose each expert, in order: [experts, tokens], of which `counts` are filled."""
    expert, count = tl.program_id(0), 0
    for start in range(0, n_tokens * TOP_K, PAIRS):
        pairs = start + tl.arange(0, PAIRS)
        in_range = pairs < n_tokens * TOP_K
        has_weight = tl.load(weights_ptr + pairs, mask=in_range, other=0.0) > 0
        is_member = has_weight & (tl.load(experts_ptr + pairs, mask=in_range, other=0) == expert)
        places = count + tl.cumsum(is_member.to(tl.int32), 0) - 1
        tl.store(members_ptr + expert * n_tokens + places, pairs, mask=is_member & (places < n_tokens))
        count += tl.sum(is_member.to(tl.int32))
    tl.store(counts_ptr + expert, tl.minimum(count, n_tokens))


@triton.jit(do_not_specialize=["n_tokens"])  # type: ignore[untyped-decorator]
def project_kernel(
    members_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    inputs_ptr: tl.tensor,
    matrices_ptr: tl.tensor,
    outputs_ptr: tl.tensor,
    n_tokens: tl.tensor,
    n_columns: tl.tensor,
    depth: tl.tensor,
    IS_UP: tl.constexpr,
    TOP_K: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Each pair times its expert's matrix. Going up, the inputs are tokens, and the outputs are activations."""
    expert = tl.program_id(2).to(tl.int64)
    # Programs that run together share a few rows and columns, which then stay in the L2 cache.
    row_tile, column_tile = tl.swizzle2d(tl.program_id(1), tl.program_id(0), tl.num_programs(1), tl.num_programs(0), 8)
    count = tl.load(counts_ptr + expert)
    if row_tile * TOKENS >= count:
        return
    places = (row_tile * TOKENS + tl.arange(0, TOKENS))[:, None]
    # Going up, the gate's and the up's columns alternate, so that one product gives both.
    MATRICES: tl.constexpr = 2 if IS_UP else 1
    first_column, lanes = column_tile * (COLUMNS // MATRICES), tl.arange(0, COLUMNS)[None, :]
    # Past the edges a real row and column are read again, which spares the loop two masks.
    pairs = tl.load(members_ptr + expert * n_tokens + tl.minimum(places, count - 1)).to(tl.int64)
    rows = lanes % MATRICES * n_columns + tl.minimum(first_column + lanes // MATRICES, n_columns - 1)
    across, down = tl.arange(0, DEPTH)[None, :], tl.arange(0, DEPTH)[:, None]
    inputs = inputs_ptr + (pairs // TOP_K if IS_UP else pairs) * depth + across
    matrix = matrices_ptr + (expert * MATRICES * n_columns + rows) * depth + down
    product = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for start in range(0, depth, DEPTH):
        values = tl.load(inputs + start, mask=across < depth - start, other=0.0)
        factor = tl.load(matrix + start, mask=down < depth - start, other=0.0)
        product = tl.dot(values, factor, product, input_precision=PRECISION)
    if IS_UP:
        gate, up = tl.split(tl.reshape(product, (TOKENS, COLUMNS // 2, 2)))
        result = gate * tl.sigmoid(gate) * up
    else:
        result = product
    columns = first_column + tl.arange(0, COLUMNS // MATRICES)[None, :]
    tl.store(outputs_ptr + pairs * n_columns + columns, result, mask=(places < count) & (columns < n_columns))


@triton.jit(do_not_specialize=["n_tokens"])  # type: ignore[untyped-decorator]
def combine_kernel(
    weights_ptr: tl.tensor,
    by_pair_ptr: tl.tensor,
    output_ptr: tl.tensor,
    n_tokens: tl.tensor,
    hidden: tl.tensor,
    TOP_K: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes each routed token's weighted sum, and leaves the other rows alone."""
    tokens = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    is_routed = tokens < 0
    mixed = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for slot in tl.static_range(TOP_K):
        pairs = tokens * TOP_K + slot
        weight = tl.load(weights_ptr + pairs, mask=tokens < n_tokens, other=0.0)
        output = tl.load(by_pair_ptr + pairs * hidden + columns, mask=(weight > 0) & (columns < hidden), other=0.0)
        mixed += weight * output.to(tl.float32)
        is_routed = is_routed | (weight > 0)
    tl.store(output_ptr + tokens * hidden + columns, mixed, mask=is_routed & (columns < hidden))


_GROUPED_AT_ONCE, _COMBINED_TOKENS, _COMBINED_COLUMNS = 1024, 16, 256


class FullExperts(nn.Module):
    """If `routes_all`, every token has weight, and the general expert runs as one of the stack: see `adopt`."""

    def __init__(self, experts: Sequence[Mapping[str, Tensor]], like: Tensor, share: Share, routes_all: bool) -> None:
        super().__init__()
        self.routes_all = routes_all
        hidden, inner = share.of(experts[0]["down_proj.weight"], 1).shape
        self.gate_up = constant(like.new_zeros(len(experts) + 1, 2 * inner, hidden))
        self.down = constant(like.new_zeros(len(experts) + 1, hidden, inner))
        for number, expert in enumerate(experts, start=1):
            for name, half in zip(("gate", "up"), self.gate_up[number].chunk(2), strict=True):
                half.copy_(share.of(expert[f"{name}_proj.weight"], 0))
            self.down[number].copy_(share.of(expert["down_proj.weight"], 1))

    def adopt(self, gate_up: Sequence[Tensor], down: Tensor) -> None:
        """Move the original MLP's weights into the stack, to hold them once. `gate_up` is one fused tensor or two."""
        places = [*self.gate_up[0].chunk(len(gate_up)), self.down[0]]
        for parameter, place in zip([*gate_up, down], places, strict=True):
            parameter.data = place.copy_(parameter.data)

    def forward(self, tokens: Tensor, route: Route, block: Block) -> Tensor:
        output = tokens.new_zeros(tokens.shape) if self.routes_all else block.down(block.up(tokens)[2])
        _mix(route.weights, route.experts, tokens, self.gate_up, self.down, self.routes_all, output)
        return output


@torch.library.custom_op("upsafe::mix_full", mutates_args=("output",))
def _mix(
    weights: Tensor, experts: Tensor, tokens: Tensor, gate_up: Tensor, down: Tensor, routes_all: bool, output: Tensor
) -> None:
    """Puts the routed tokens' mixtures in place of their rows of `output`."""
    (n_experts, hidden, inner), (n_tokens, top_k) = down.shape, weights.shape
    shape = ExpertShape(hidden, inner, n_experts, top_k, None, str(down.dtype).removeprefix("torch."))
    tiles, tokens = tiles_for(shape, n_tokens), tokens.contiguous()
    if tiles.prefers_vllm and routes_all:
        from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

        output.copy_(fused_experts(tokens, gate_up, down, weights, experts))
        return
    groups = experts.new_empty(n_experts, n_tokens), experts.new_empty(n_experts)
    launch(group_kernel, (n_experts,), weights, experts, *groups, n_tokens, top_k, _GROUPED_AT_ONCE)
    activations = _project(shape, tiles, groups, tokens, gate_up, is_up=True)
    by_pair = _project(shape, tiles, groups, activations, down, is_up=False)
    grid = triton.cdiv(n_tokens, _COMBINED_TOKENS), triton.cdiv(hidden, _COMBINED_COLUMNS)
    launch(combine_kernel, grid, weights, by_pair, output, n_tokens, hidden, top_k, _COMBINED_TOKENS, _COMBINED_COLUMNS)


def _project(
    shape: ExpertShape, tiles: Tiles, groups: tuple[Tensor, Tensor], inputs: Tensor, matrices: Tensor, is_up: bool
) -> Tensor:
    n_tokens, n_columns = groups[0].shape[1], shape.inner if is_up else shape.hidden
    outputs = inputs.new_empty(n_tokens * shape.top_k, n_columns)
    launch(
        project_kernel,
        (triton.cdiv(matrices.shape[1], tiles.columns), triton.cdiv(n_tokens, tiles.tokens), shape.n_experts),
        *(*groups, inputs, matrices, outputs, n_tokens, n_columns, inputs.shape[1]),
        *(is_up, shape.top_k, tiles.tokens, tiles.columns, tiles.depth, precision(shape.dtype)),
        **tiles.options,
    )
    return outputs
