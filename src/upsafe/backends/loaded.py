"""A bundle on its base model, ready to answer a program's prompts. Importing this needs no torch."""

import threading
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import TYPE_CHECKING

from upsafe.backends.backend import Backend, Decoding, Request, Response
from upsafe.conversation import Message
from upsafe.errors import UserError

if TYPE_CHECKING:
    from upsafe.model.calibration import Calibration

_DEFAULTS = Decoding()


class LoadedBundle:
    """Made by `upsafe.api.load`."""

    def __init__(self, backend: Backend, calibration: "Calibration | None") -> None:
        self._backend, self._calibration = backend, calibration
        # The model holds the τ of the batch that it is answering.
        self._turn = threading.Lock()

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
        self._check_calibration([each for each in requests if each.tau])
        with self._turn:
            batches = (requests[start : start + batch_size] for start in range(0, len(requests), batch_size))
            return [response for batch in batches for response in self._backend.generate(batch)]

    def _check_calibration(self, requests: list[Request]) -> None:
        if self._calibration and requests:
            self._calibration.check_serves(each.tau or 0 for each in requests)
            longest = max(each.max_new_tokens or 1 for each in requests)
            decoding = Decoding(max_new_tokens=longest, temperature=max(each.temperature or 0 for each in requests))
            for departure in self._calibration.departures(decoding, [each.prefill for each in requests]):
                warnings.warn(departure, stacklevel=3)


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
