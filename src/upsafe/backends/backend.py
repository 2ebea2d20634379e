"""What a backend is asked and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, Protocol, Self

from pydantic import Field

from upsafe.settings import Count, Settings


class Decoding(Settings):
    max_new_tokens: Count = 512
    temperature: Annotated[float, Field(ge=0)] = 0.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    batch_size: Count = 32


@dataclass(frozen=True)
class Request:
    prompt: str
    prefill: str = ""
    seed: int = 0
    tau: float | None = None


@dataclass(frozen=True)
class Response:
    """`response` is generated text only, without the prefill. It is None for a prompt too long to answer."""

    response: str | None
    finish_reason: Literal["stop", "length", "prompt_too_long"]
    prompt_tokens: int
    response_tokens: int = 0
    engaged_tokens: int = 0


class Backend(Protocol):
    def generate(self, requests: Sequence[Request]) -> list[Response]:
        """Answer one batch, in order."""


class TimedBackend(Backend, Protocol):
    def at_length(self, n_tokens: int) -> Self:
        """The same model, giving exactly this many tokens, past any end of turn. At most `max_new_tokens`."""

    def peak_bytes(self) -> int:
        """See `upsafe.model.runtime.peak_bytes`."""

    def close(self) -> None: ...
