"""The upcycled layer as vLLM needs it: fixed shapes, no branch on data, and split over tensor-parallel ranks.

Every safety expert runs on every token, and is weighted by 0 where it is not chosen.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from vllm.distributed import get_tp_group, tensor_model_parallel_all_reduce
from vllm.model_executor.layers.activation import get_act_and_mul_fn

from upsafe.plugin.routers import Router, constant


class RoutedMlp(nn.Module):
    """Takes over vLLM's fused projections under their own names, so that the base weights load as they would."""

    def __init__(self, block: Any, activation: str, router: Router, experts: list[Mapping[str, Tensor]]) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj, self.router = block.gate_up_proj, block.down_proj, router
        self.activation = get_act_and_mul_fn(activation)
        self.is_low_rank = "down_proj.weight" not in experts[0]
        self.safety: Any = nn.ModuleList(map(_LowRankExpert if self.is_low_rank else _FullExpert, experts))
        # The ranks' parts are summed once, after mixing.
        self.is_split, self.down_proj.reduce_results = get_tp_group().world_size > 1, False

    def forward(self, hidden: Tensor) -> Tensor:
        tokens = hidden.flatten(0, -2)
        weights, projected = self.router(tokens), self.gate_up_proj(tokens)
        mix = self._mix_low_rank if self.is_low_rank else self._mix_full
        output = mix(tokens, projected, weights.T[..., None], weights.any(-1, keepdim=True))
        return (tensor_model_parallel_all_reduce(output) if self.is_split else output).view_as(hidden)

    def _mix_full(self, tokens: Tensor, projected: Tensor, weights: Tensor, is_routed: Tensor) -> Tensor:
        original = self.down_proj(self.activation(projected))
        mixed = weights[0] * original
        for number, expert in enumerate(self.safety, start=1):
            mixed += weights[number] * linear(self.activation(linear(tokens, expert.gate_up)), expert.down)
        return torch.where(is_routed, mixed.to(original.dtype), original)

    def _mix_low_rank(self, tokens: Tensor, projected: Tensor, weights: Tensor, is_routed: Tensor) -> Tensor:
        """The down projection is linear, so the experts are mixed before it, and each base matrix is used once."""
        inner = self.activation(projected)
        mixed, update = weights[0] * inner, torch.zeros_like(tokens, dtype=torch.float32)
        for number, expert in enumerate(self.safety, start=1):
            own = self.activation(projected + linear(linear(tokens, expert.gate_up_a), expert.gate_up_b))
            mixed += weights[number] * own
            update += weights[number] * linear(linear(own, expert.down_a), expert.down_b)
        output: Tensor = self.down_proj(torch.where(is_routed, mixed.to(inner.dtype), inner))
        return torch.where(is_routed, (output + update).to(output.dtype), output)


class _FullExpert(nn.Module):
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.gate_up = _held(torch.cat([_share(weights[f"{name}_proj.weight"], 0) for name in ("gate", "up")]))
        self.down = _held(_share(weights["down_proj.weight"], 1))


class _LowRankExpert(nn.Module):
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        a, b = ([weights[f"{name}_proj.lora_{part}.weight"] for name in ("gate", "up", "down")] for part in "AB")
        self.gate_up_a = _held(torch.cat(a[:2]))
        self.gate_up_b = _held(torch.block_diag(_share(b[0], 0), _share(b[1], 0)))
        self.down_a, self.down_b = _held(_share(a[2], 1)), _held(b[2])


def _share(matrix: Tensor, inner_axis: int) -> Tensor:
    """This rank's part of the MLP's inner dimension, cut as vLLM cuts the base matrices."""
    group = get_tp_group()
    return matrix.chunk(group.world_size, inner_axis)[int(group.rank_in_group)]


def _held(matrix: Tensor) -> Tensor:
    return constant(matrix.to(torch.get_default_dtype()))
