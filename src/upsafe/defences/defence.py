"""A defence is a way to answer. With a name and settings it is a variant; at one value of its knob, a condition."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from upsafe.backends.backend import Backend, Request, Response
from upsafe.settings import Name, Settings


class Defence(Settings):
    # Raised when `answer` changes, which discards the defence's stored responses.
    version: ClassVar[int]

    name: Name
    method: str

    def knobs(self) -> Sequence[float | None]:
        return (None,)

    def answer_settings(self) -> dict[str, Any]:
        """What decides its answers, besides the backend, the prompts and the knob."""
        return {"method": self.method, "version": self.version}

    @abstractmethod
    def answer(self, backend: Backend, requests: Sequence[Request], knob: float | None) -> list[Response]:
        """Answer one batch. Keep it whole and in order: rounding depends on the batch, and would pass for an effect."""
