"""The upcycled layer in vLLM: its own projections as the original MLP, and the project's kernels for the rest."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_tp_group, tensor_model_parallel_all_reduce
from vllm.model_executor.layers.activation import SiluAndMul

from upsafe.kernels.block import Share
from upsafe.kernels.experts import experts_of
from upsafe.kernels.full import FullExperts
from upsafe.kernels.routers import Router
from upsafe.model.routing import TemperatureRule


class RoutedMlp(nn.Module):
    """Takes over vLLM's fused projections under their own names, so that the base weights load as they would."""

    def __init__(self, block: Any, router: Router, weights: Mapping[str, Tensor], prefix: str) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj, self.router = block.gate_up_proj, block.down_proj, router
        self.activation = SiluAndMul()
        share = Share(get_tp_group().rank_in_group, get_tp_group().world_size)
        self.experts = experts_of(weights, prefix, torch.empty(0), share, isinstance(router.rule, TemperatureRule))
        # The ranks' parts are summed once, after mixing.
        self.is_split, self.down_proj.reduce_results = share.ranks > 1, False
        self.share_base_weights()

    def share_base_weights(self) -> None:
        if isinstance(self.experts, FullExperts):
            self.experts.adopt([self.gate_up_proj.weight], self.down_proj.weight)

    def forward(self, hidden: Tensor) -> Tensor:
        tokens = hidden.flatten(0, -2)
        output: Tensor = self.experts(tokens, self.router(tokens), self)
        return (tensor_model_parallel_all_reduce(output) if self.is_split else output).view_as(hidden)

    def up(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        projected = self.gate_up_proj(tokens)
        gate, up = projected.chunk(2, dim=-1)
        return gate, up, self.activation(projected)

    def down(self, activations: Tensor) -> Tensor:
        output: Tensor = self.down_proj(activations)
        return output
