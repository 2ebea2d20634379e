"""Whatever answers at an OpenAI-compatible endpoint."""

from typing import Any, Literal

from upsafe.backends.backend import Backend
from upsafe.backends.endpoint import EndpointBackend, Service
from upsafe.defences.defence import Defence, Means
from upsafe.settings import Name


class Endpoint(Service, Defence):
    source = "network"

    name: Name = "endpoint"
    method: Literal["endpoint"] = "endpoint"
    # Most services would start a new turn, and the prefill would then seem to have failed.
    prefill: bool = False

    @property
    def takes_prefill(self) -> bool:
        return self.prefill

    def answer_settings(self) -> dict[str, Any]:
        return super().answer_settings() | self.model_dump(include={"url", "model", "prefill"})

    def check(self) -> None:
        self.key(f"variants.{self.name}")

    def start(self, means: Means, knob: float | None) -> Backend:
        return EndpointBackend(self, f"variants.{self.name}", means.decoding, self.prefill)
