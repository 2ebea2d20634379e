"""A base model with a bundle, as a vLLM model."""

from typing import Any

import torch
from vllm.model_executor.models.transformers import TransformersForCausalLM

from upsafe.kernels.routers import Router, StepTokens
from upsafe.model.layer import decoder_layers
from upsafe.plugin.layer import RoutedMlp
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
            block.mlp = RoutedMlp(block.mlp, router, weights, f"layers.{index}.safety")

    def load_weights(self, weights: Any) -> Any:
        loaded = super().load_weights(weights)
        # Again, since offloading may have moved them. Some loaders never come here, and write in place.
        for module in self.modules():
            if isinstance(module, RoutedMlp):
                module.share_base_weights()
        return loaded

    @staticmethod
    def get_model_state_cls() -> type[DialState]:
        return DialState
