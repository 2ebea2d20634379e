"""Full experts: each runs on the tokens that chose it, and on no other."""

from collections.abc import Mapping, Sequence

import torch
import triton
from torch import Tensor, nn

from upsafe.kernels.block import Block, Share, constant
from upsafe.kernels.full_kernels import combine_kernel, group_kernel, project_kernel
from upsafe.kernels.launch import launch, precision
from upsafe.kernels.shape import ExpertShape
from upsafe.kernels.tiles import Tiles, tiles_for
from upsafe.model.routing import Route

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
        """Moves the original's parameters into the stack, so that they are held once. The first two may be fused."""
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
