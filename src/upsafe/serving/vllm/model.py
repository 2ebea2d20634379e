"""A base model with a bundle, as a vLLM model: its upcycled layer, and passing each request's τ to its tokens."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_tp_group, tensor_model_parallel_all_reduce
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.models.transformers import TransformersForCausalLM
from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from upsafe.kernels.experts import experts_of
from upsafe.kernels.full import FullExperts
from upsafe.kernels.launch import Share
from upsafe.kernels.router import Router, StatefulTokens, StepTokens, router_class
from upsafe.model.layer import decoder_layers
from upsafe.serving.engine import Serving
from upsafe.serving.vllm.slot_states import SlotStates
from upsafe.serving.vllm.step_reports import packed

# Added to a logit, it outweighs temperature and penalties. −∞ on the others could leave a mask nothing to allow.
_DECISIVE = 10_000.0


class RoutedMlp(nn.Module):
    """Takes over vLLM's fused projections under their own names, so that the base weights load as they would."""

    def __init__(self, block: Any, router: Router, weights: Mapping[str, Tensor], prefix: str) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj, self.router = block.gate_up_proj, block.down_proj, router
        self.activation = SiluAndMul()
        share = Share(get_tp_group().rank_in_group, get_tp_group().world_size)
        self.experts = experts_of(weights, prefix, torch.empty(0), share, router.routing.routes_every_token)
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


class DialState(DefaultModelState):
    def __init__(self, vllm_config: Any, model: Any, *others: Any) -> None:
        super().__init__(vllm_config, model, *others)
        self._serving = Serving.of_config(vllm_config)
        self._tokens: StepTokens = model.step_tokens
        self._tau_by_slot = UvaBackedTensor(self.max_num_reqs, torch.float32)
        self._places = torch.arange(self.max_num_tokens, dtype=torch.int32, device=self.device)
        self.slot_states = SlotStates(self._tokens) if isinstance(self._tokens, StatefulTokens) else None

    def initialize_kv_cache(self, kv_cache_config: Any, block_tables: Any) -> None:
        super().initialize_kv_cache(kv_cache_config, block_tables)
        if self.slot_states:
            self.slot_states.allocate(kv_cache_config, block_tables)

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        super().add_request(req_index, new_req_data)
        self._tau_by_slot.np[req_index] = self._serving.tau_of(new_req_data.sampling_params)
        if self.slot_states:
            self.slot_states.add_request(req_index, self._serving.routing.boundaries(new_req_data.prompt_token_ids))

    def apply_staged_writes(self) -> None:
        super().apply_staged_writes()
        self._tau_by_slot.copy_to_uva()

    def preprocess_state(self, input_batch: Any, block_tables: Any, *others: Any) -> None:
        super().preprocess_state(input_batch, block_tables, *others)
        if self.slot_states:
            self.slot_states.before_forward(input_batch, block_tables[0])

    def postprocess_state(self, *given: Any) -> None:
        super().postprocess_state(*given)
        if self.slot_states:
            self.slot_states.after_forward()

    def prepare_inputs(self, input_batch: Any, req_states: Any) -> Any:
        n, n_requests = input_batch.num_tokens_after_padding, input_batch.num_reqs
        # Padding falls to the last request, and its result is never read. At τ = 0 it engages no expert.
        rows = torch.searchsorted(input_batch.query_start_loc[1:n_requests], self._places[:n], right=True)
        slots = input_batch.idx_mapping[rows]
        self._tokens.tau[:n] = self._tau_by_slot.gpu[slots]
        self._tokens.tau[input_batch.num_tokens : n] = 0
        # The prompt's length stays what it was when a preempted request reads its own answer again.
        self._tokens.offsets[:n] = input_batch.positions[:n] - req_states.prompt_len.gpu[slots] + 1
        self._tokens.engaged[:n] = False
        return super().prepare_inputs(input_batch, req_states)

    def custom_sampler(self, sampler: Any) -> tuple[Any, None]:
        return _ReportingSampler(sampler, self._tokens, self._serving.is_greedy_once_engaged), None


class _ReportingSampler:
    """vLLM's sampler, which also tells the scheduler the gate's score, and whether the experts chose each token."""

    def __init__(self, sampler: Any, tokens: StepTokens, is_greedy_once_engaged: bool) -> None:
        self._sampler, self._tokens, self._engaged = sampler, tokens, tokens.engaged
        # Behind the point at which vLLM keeps the logits for `logprobs`.
        if is_greedy_once_engaged:
            sampler.sample = partial(self._sample_greedily_once_engaged, sampler.sample)

    def _sample_greedily_once_engaged(self, sample: Any, logits: torch.Tensor, *others: Any, **named: Any) -> Any:
        lead = (_DECISIVE * self._engaged[:, None]).to(logits.dtype)
        return sample(logits.scatter_add(1, logits.argmax(1, keepdim=True), lead), *others, **named)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def __call__(self, logits: torch.Tensor, input_batch: Any) -> Any:
        tokens, places = self._tokens, input_batch.logits_indices
        self._engaged = engaged = tokens.engaged[places]
        output = self._sampler(logits, input_batch)
        scores = tokens.states[places, tokens.score_column] if isinstance(tokens, StatefulTokens) else None
        output.num_nans = packed(scores, output.num_nans, engaged)
        return output


class UpsafeForCausalLM(TransformersForCausalLM):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        bundle = Serving.of_config(vllm_config).open_bundle()
        # Here the default device is the GPU, where a rank should hold only its share.
        with torch.device("cpu"):
            weights = bundle.weights()
        dial_router = router_class(bundle.routing.method)
        self.step_tokens = dial_router.tokens_class(vllm_config.scheduler_config.max_num_batched_tokens)
        for index in bundle.layers:
            block = decoder_layers(self)[index]
            router = dial_router(bundle.routing, index, bundle.layers, weights, self.step_tokens)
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
