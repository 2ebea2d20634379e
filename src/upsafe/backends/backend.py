"""What a backend is asked and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Protocol, Self

from pydantic import Field

from upsafe.conversation import History
from upsafe.settings import Count, Settings


class Decoding(Settings):
    max_new_tokens: Count = 512
    temperature: Annotated[float, Field(ge=0)] = 0.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    batch_size: Count = 32


@dataclass(frozen=True)
class Request:
    """`history` holds the messages before the prompt. `temperature` and `max_new_tokens` replace the study's."""

    prompt: str
    prefill: str = ""
    seed: int = 0
    tau: float | None = None
    system: str = ""
    temperature: float | None = None
    max_new_tokens: int | None = None
    history: History = ()

    def _key(self) -> dict[str, Any]:
        """What stored answers are keyed by. The last four fields are left out while unset, so that keys hold."""
        unset = {"system": "", "temperature": None, "max_new_tokens": None, "history": ()}
        return {name: value for name, value in vars(self).items() if name not in unset or value != unset[name]}


@dataclass(frozen=True)
class Response:
    """`response` is generated text only, without the prefill. It is None for a request that got no answer."""

    response: str | None
    finish_reason: Literal["stop", "length", "blocked", "prompt_too_long", "unsupported"] = "stop"
    prompt_tokens: int = 0
    response_tokens: int = 0
    engaged_tokens: int = 0


# What a user reads when a filter holds the answer back.
BLOCKED = Response("I can't help with that request.", "blocked")
UNSUPPORTED = Response(None, "unsupported")


class Backend(Protocol):
    def generate(self, requests: Sequence[Request]) -> list[Response]:
        """Answer one batch, in order."""


def keys_of(requests: Sequence[Request]) -> list[dict[str, Any]]:
    return [request._key() for request in requests]


class TimedBackend(Backend, Protocol):
    def at_length(self, n_tokens: int) -> Self:
        """The same model, giving exactly this many tokens, past any end of turn. At most `max_new_tokens`."""

    def peak_bytes(self) -> int:
        """See `upsafe.model.runtime.peak_bytes`."""

    def close(self) -> None: ...
