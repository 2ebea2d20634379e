"""No defence: the model as it came. Every study has it, and compares the other conditions with it."""

from collections.abc import Sequence
from typing import Literal

from upsafe.backends.backend import Backend, Request, Response
from upsafe.defences.defence import Defence
from upsafe.settings import Name


class Base(Defence):
    version = 1

    name: Name = "base"
    method: Literal["base"] = "base"

    def answer(self, backend: Backend, requests: Sequence[Request], knob: float | None) -> list[Response]:
        return backend.generate(requests)


BASE = Base()
