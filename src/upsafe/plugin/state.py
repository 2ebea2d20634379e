"""A worker's side of each step: from the requests' τ to the tokens', and back with the tokens that were engaged."""

from typing import Any

import torch
from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from upsafe.kernels.routers import StepTokens
from upsafe.plugin.serving import Serving


class DialState(DefaultModelState):
    def __init__(self, vllm_config: Any, model: Any, *others: Any) -> None:
        super().__init__(vllm_config, model, *others)
        self._serving = Serving.of_config(vllm_config)
        self._tokens: StepTokens = model.step_tokens
        self._tau_by_slot = UvaBackedTensor(self.max_num_reqs, torch.float32)
        self._places = torch.arange(self.max_num_tokens, dtype=torch.int32, device=self.device)

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        super().add_request(req_index, new_req_data)
        self._tau_by_slot.np[req_index] = self._serving.tau_of(new_req_data.sampling_params)

    def apply_staged_writes(self) -> None:
        super().apply_staged_writes()
        self._tau_by_slot.copy_to_uva()

    def prepare_inputs(self, input_batch: Any, req_states: Any) -> Any:
        n, n_requests = input_batch.num_tokens_after_padding, input_batch.num_reqs
        # Padding falls to the last request, and its result is never read.
        rows = torch.searchsorted(input_batch.query_start_loc[1:n_requests], self._places[:n], right=True)
        slots = input_batch.idx_mapping[rows]
        self._tokens.tau[:n] = self._tau_by_slot.gpu[slots]
        # The prompt's length stays what it was when a preempted request reads its own answer again.
        self._tokens.offsets[:n] = input_batch.positions[:n] - req_states.prompt_len.gpu[slots] + 1
        self._tokens.engaged[:n] = False
        return super().prepare_inputs(input_batch, req_states)

    def custom_sampler(self, sampler: Any) -> tuple[Any, None]:
        return _ReportingSampler(sampler, self._tokens), None


class _ReportingSampler:
    """vLLM's sampler, which also tells the scheduler whether the safety experts chose each token.

    The count of NaNs is the one number for each request that gets there without waiting for the GPU. So the flag goes
    along as its lowest bit, and the scheduler takes it off again.
    """

    def __init__(self, sampler: Any, tokens: StepTokens) -> None:
        self._sampler, self._tokens = sampler, tokens

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def __call__(self, logits: torch.Tensor, input_batch: Any) -> Any:
        output = self._sampler(logits, input_batch)
        engaged = self._tokens.engaged[input_batch.logits_indices].int()
        output.num_nans = engaged if output.num_nans is None else 2 * output.num_nans + engaged
        return output
