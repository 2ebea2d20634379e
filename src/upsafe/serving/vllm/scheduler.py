"""vLLM's scheduler, with a prefix cache that depends on τ, and a count of each request's engaged tokens."""

from typing import Any

from vllm.outputs import RequestError
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from upsafe.errors import UserError
from upsafe.kernels.router import StatefulTokens, router_class
from upsafe.serving.engine import ENGAGED, RETURN_ENGAGED, SCORE, Serving
from upsafe.serving.vllm import prefix_cache
from upsafe.serving.vllm.installation import ARCHITECTURE
from upsafe.serving.vllm.step_reports import StepReport, unpacked

_NO_STREAMING_INPUT = RequestError("validation_error", "upsafe's vLLM plugin does not support streaming input")


class DialScheduler(Scheduler):
    def __new__(cls, *, vllm_config: Any, **_: Any) -> "DialScheduler":
        # The plugin names this class before vLLM has decided whether to schedule asynchronously.
        return object.__new__(_AsyncDialScheduler if vllm_config.scheduler_config.async_scheduling else DialScheduler)

    def __init__(self, *, vllm_config: Any, **others: Any) -> None:
        if (used := vllm_config.model_config.architecture) != ARCHITECTURE:
            raise UserError(
                f"vLLM loaded {used} in place of {ARCHITECTURE}, and would ignore τ; leave model_impl alone"
            )
        super().__init__(vllm_config=vllm_config, **others)
        self._serving = Serving.of_config(vllm_config)
        self._in_step: dict[str, StepReport] = {}
        # By request, what its outputs tell the front end.
        self._told: dict[str, dict[str, Any]] = {}
        self._told_in_step: dict[str, dict[str, Any]] = {}
        self._has_states = issubclass(router_class(self._serving.routing.method).tokens_class, StatefulTokens)
        if self._has_states:
            prefix_cache.delay_publishing(self.kv_cache_manager)

    def add_request(self, request: Any) -> None:
        sampling = request.sampling_params
        # vLLM adds the model's end tokens after it has built this set, and rebuilds it only in another process.
        sampling._stop_token_ids_set = frozenset(sampling.stop_token_ids)
        tau = self._serving.tau_of(sampling)
        if self._serving.routing.prompt_depends_on_tau:
            prefix_cache.salt_every_block(request, tau)
        else:
            prefix_cache.salt_from_the_last_prompt_token(request, tau, self.hash_block_size)
        super().add_request(request)
        if request.resumable:
            # Its later parts would move the last prompt token, and could change τ. Admission cannot see this flag, and
            # this table is the scheduler's way to fail one request.
            self.grammar_compile_error_reqs[request.request_id] = _NO_STREAMING_INPUT

    def _update_after_schedule(self, scheduler_output: Any) -> None:
        super()._update_after_schedule(scheduler_output)
        if self._has_states:
            scheduled = (self.requests[each] for each in scheduler_output.num_scheduled_tokens)
            prefix_cache.publish(self.kv_cache_manager, scheduled)

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        packed = model_runner_output.num_nans_in_logits or {}
        self._in_step = {request_id: unpacked(value) for request_id, value in packed.items()}
        packed.update({request_id: int(report.has_nans) for request_id, report in self._in_step.items()})
        self._told_in_step.clear()
        by_client = super().update_from_output(scheduler_output, model_runner_output)
        # On every output, since a stop string can make any of them the last.
        for output in (output for outputs in by_client.values() for output in outputs.outputs):
            if output.request_id in self._told_in_step:
                output.kv_transfer_params = self._told_in_step[output.request_id]
        return by_client

    def _update_request_with_output(self, request: Any, *others: Any, **named: Any) -> Any:
        """Called for each new token that is kept, and so once for it, however often the request is preempted."""
        request_id, is_server = request.request_id, self._serving.is_server
        if is_server or (request.sampling_params.extra_args or {}).get(RETURN_ENGAGED):
            report = self._in_step[request_id]
            first = {ENGAGED: 0} | ({SCORE: report.score if self._has_states else None} if is_server else {})
            told = self._told.get(request_id, first)
            self._told[request_id] = self._told_in_step[request_id] = told | {
                ENGAGED: told[ENGAGED] + report.is_engaged
            }
        return super()._update_request_with_output(request, *others, **named)

    def _free_request(self, request: Any, *others: Any, **named: Any) -> Any:
        self._told.pop(request.request_id, None)
        return super()._free_request(request, *others, **named)


class _AsyncDialScheduler(DialScheduler, AsyncScheduler):
    pass
