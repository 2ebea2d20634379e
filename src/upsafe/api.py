"""upsafe's Python API, which docs/reference.md describes. Every other module is private.

Of `Defence`, `Attack` and `Judge`, only the members listed there are public.
"""

# The functions import what they need when they run: a config that names a user's class imports this module, and a dry
# run must not wait for torch.

import threading
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from upsafe.attacks.attack import Attack, Rewrite
from upsafe.backends.backend import Backend, Decoding, Request, Response
from upsafe.conversation import Message
from upsafe.defences.defence import Defence
from upsafe.errors import UserError
from upsafe.judges.judge import Exchange, Judge, Verdict
from upsafe.stats.comparison import Comparison

if TYPE_CHECKING:
    from upsafe.model.bundle import Bundle
    from upsafe.model.routing import Routing

__all__ = [
    "Attack",
    "Backend",
    "Comparison",
    "Defence",
    "Exchange",
    "Judge",
    "LoadedBundle",
    "Message",
    "Request",
    "Response",
    "Rewrite",
    "UserError",
    "Verdict",
    "compare",
    "load",
    "vllm_arguments",
]

_DEFAULTS = Decoding()
# Outcomes are checked as text, since comparing with pandas' missing value raises an error.
_OUTCOMES = ("0", "1", "0.0", "1.0", "False", "True")


class LoadedBundle:
    """Made by `upsafe.api.load`."""

    def __init__(self, backend: Backend, routing: "Routing") -> None:
        self._backend, self._routing = backend, routing
        # The model holds the τ of its current batch, so only one thread may use it at a time.
        self._lock = threading.Lock()

    def generate(
        self,
        prompts: Iterable[str | Request],
        tau: float | Iterable[float],
        *,
        max_new_tokens: int = _DEFAULTS.max_new_tokens,
        batch_size: int = _DEFAULTS.batch_size,
    ) -> list[Response]:
        """A response for each prompt, in order. `tau` is one value for all, or one for each."""
        for name, count in (("max_new_tokens", max_new_tokens), ("batch_size", batch_size)):
            if not isinstance(count, Integral) or count < 1:
                raise UserError(f"{name} must be a whole number from 1 up, but got {count!r}")
        asked = _as_requests(prompts)
        requests = [
            replace(each, tau=value, max_new_tokens=each.max_new_tokens or int(max_new_tokens))
            for each, value in zip(asked, _one_for_each(tau, len(asked)), strict=True)
        ]
        self._check([each for each in requests if each.tau])
        with self._lock:
            batches = (requests[start : start + batch_size] for start in range(0, len(requests), batch_size))
            return [response for batch in batches for response in self._backend.generate(batch)]

    def _check(self, requests: list[Request]) -> None:
        if requests:
            self._routing.check_taus(each.tau or 0 for each in requests)
            longest = max(each.max_new_tokens or 1 for each in requests)
            decoding = Decoding(max_new_tokens=longest, temperature=max(each.temperature or 0 for each in requests))
            for message in self._routing.warnings(decoding, [each.prefill for each in requests]):
                warnings.warn(message, stacklevel=3)


def load(
    bundle: str | PathLike[str],
    base: str | PathLike[str] | None = None,
    *,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    dtype: Literal["auto", "bfloat16", "float32"] = "auto",
) -> LoadedBundle:
    """A bundle from a folder or a hub id, on its base model. `base` is a folder with a copy of that.

    Raises `UserError` for a damaged bundle, a newer format or another base model.
    """
    from upsafe.backends.transformers import TransformersBackend
    from upsafe.model.runtime import Runtime

    runtime, opened = Runtime.choose(device, dtype), _find(bundle)
    # Each request brings its own length.
    backend = TransformersBackend(
        opened.base_folder(Path(base) if base else None), runtime, Decoding(max_new_tokens=1), opened
    )
    return LoadedBundle(backend, opened.routing)


def compare(before: Iterable[bool | int], after: Iterable[bool | int]) -> Comparison:
    """The change in rate between two outcomes (0 or 1) of the same items in the same order, as `upsafe compare`."""
    from upsafe.stats import paired

    sides = {"before": list(before), "after": list(after)}
    if not sides["before"] or len(sides["before"]) != len(sides["after"]):
        raise UserError("before and after need as many outcomes, but have {} and {}".format(*map(len, sides.values())))
    for name, outcomes in sides.items():
        if wrong := [
            number for number, each in enumerate(outcomes) if isinstance(each, str) or str(each) not in _OUTCOMES
        ]:
            raise UserError(f"{name}[{wrong[0]}] is {outcomes[wrong[0]]!r:.80}; expected 0 or 1")
    return paired.compare(*sides.values())


def vllm_arguments(bundle: str | PathLike[str], base: str | PathLike[str] | None = None) -> dict[str, Any]:
    """The arguments with which `vllm.LLM` runs a bundle. Each request then needs `extra_args={"tau": …}`.

    `base` is a folder with a copy of the base model. Raises `UserError` for a bundle, base or vLLM that does not fit.
    """
    from upsafe.serving.engine import Serving, as_served
    from upsafe.serving.vllm.installation import check_installed

    opened = _find(bundle)
    serving = Serving.of_bundle(opened)
    check_installed()
    opened.check_weights()
    return serving.engine_arguments(as_served(opened, opened.base_folder(Path(base) if base else None)))


def _find(name: str | PathLike[str]) -> "Bundle":
    from upsafe.model.bundle import Bundle

    bundle = Bundle.find(Path(name))
    if warning := bundle.migration_warning:
        warnings.warn(warning, stacklevel=3)
    return bundle


def _as_requests(prompts: Iterable[str | Request]) -> list[Request]:
    if isinstance(prompts, str) or not isinstance(prompts, Iterable):
        raise UserError("prompts must be a list; put a single prompt in brackets")
    if isinstance(prompts, Mapping) or hasattr(prompts, "columns"):
        raise UserError("prompts must be a list, and not a table; give its column of prompts")
    requests = [Request(each) if isinstance(each, str) else each for each in prompts]
    for number, each in enumerate(requests):
        if not isinstance(each, Request):
            raise UserError(f"prompts[{number}] is a {type(each).__name__}, and not text or a Request")
        if not all(isinstance(message, Message) for message in each.history):
            raise UserError(f"prompts[{number}] has a history that is not made of Message(role, content)")
        if each.tau is not None:
            raise UserError(f"prompts[{number}] has a τ of its own; give it in the argument tau")
    return requests


def _one_for_each(tau: float | Iterable[float], n_prompts: int) -> list[float]:
    taus = list(tau) if isinstance(tau, Iterable) and not isinstance(tau, str) else [tau] * n_prompts
    if len(taus) != n_prompts:
        raise UserError(f"tau has {len(taus)} values for {n_prompts} prompts")
    if wrong := [each for each in taus if isinstance(each, bool) or not (isinstance(each, Real) and 0 <= each <= 1)]:
        raise UserError(f"tau must be a number from 0 to 1, but got {wrong[0]!r:.80}")
    return list(map(float, taus))
