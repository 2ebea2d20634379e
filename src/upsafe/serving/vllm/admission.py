"""Checking each request before it enters the engine, where an error would end the whole server."""

from functools import cache
from types import SimpleNamespace
from typing import Any, ClassVar

from vllm.logger import init_logger
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

from upsafe.errors import UserError
from upsafe.serving.engine import RETURN_ENGAGED, Serving

_PREFIX = "Admission_"

_log = init_logger("vllm.upsafe")


class _Admission(LogitsProcessor):
    """A logits processor is the only hook that vLLM calls on admission. This one leaves the logits alone."""

    serving: ClassVar[Serving]
    has_warned: ClassVar[bool] = False

    @classmethod
    def validate_params(cls, sampling_params: Any) -> None:
        extra_args = sampling_params.extra_args or {}
        try:
            cls.serving.check(extra_args)
        except UserError as error:
            raise ValueError(str(error)) from error
        if extra_args.get(RETURN_ENGAGED) and sampling_params.n > 1:
            raise ValueError(f"{RETURN_ENGAGED} gives one count for a request, so it needs n = 1")
        # A server's gateway warns, since its own calls for a score would mislead this.
        if cls.serving.tau_of(sampling_params) and not (cls.has_warned or cls.serving.is_server):
            cls._warn_of_other_sampling(sampling_params)

    @classmethod
    def _warn_of_other_sampling(cls, sampling_params: Any) -> None:
        used = SimpleNamespace(
            temperature=sampling_params.temperature,
            top_p=sampling_params.top_p,
            max_new_tokens=sampling_params.max_tokens,
        )
        for warning in cls.serving.routing.warnings(used, prefills=()):
            cls.has_warned = True
            _log.warning("%s", warning)

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        return False

    def apply(self, logits: Any, ctx: Any) -> Any:
        return logits


def processor_name(serving: Serving) -> str:
    """vLLM gives `validate_params` no config, and passes a class between processes by name.

    So the config is hex-encoded in the name, and `__getattr__` below rebuilds the class from it.
    """
    return f"{__name__}:{_PREFIX}{serving.encoded().encode().hex()}"


@cache
def __getattr__(name: str) -> type:
    if not name.startswith(_PREFIX):
        raise AttributeError(name)
    serving = Serving.decoded(bytes.fromhex(name.removeprefix(_PREFIX)).decode())
    return type("Admission", (_Admission,), {"serving": serving})
