"""A base model with a bundle, as a vLLM model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.models.transformers import TransformersForCausalLM

from upsafe.model.layer import decoder_layers
from upsafe.plugin.layer import RoutedMlp
from upsafe.plugin.routers import Router, StepTokens
from upsafe.plugin.serving import Serving
from upsafe.plugin.state import DialState


class UpsafeForCausalLM(TransformersForCausalLM):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        bundle = Serving.of_config(vllm_config).open_bundle()
        # Here the default device is the GPU, where a rank should hold only its share.
        with (cpu := torch.device("cpu")):
            weights, gate = bundle.weights(), bundle.gate(cpu) if bundle.calibration else None
        self.step_tokens = StepTokens(vllm_config.scheduler_config.max_num_batched_tokens)
        for index in bundle.layers:
            block = decoder_layers(self)[index]
            router = Router(bundle.routing, index, weights[f"layers.{index}.router"], gate, self.step_tokens)
            experts = [_under(f"layers.{index}.safety.{number}.", weights) for number in range(bundle.n_experts - 1)]
            block.mlp = RoutedMlp(block.mlp, self.config.hidden_act, router, experts)

    @staticmethod
    def get_model_state_cls() -> type[DialState]:
        return DialState


def _under(prefix: str, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    return {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}
