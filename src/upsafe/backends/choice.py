"""Starting the backend that a study names."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from upsafe.backends.backend import Decoding, TimedBackend
from upsafe.model.bundle import Bundle
from upsafe.model.runtime import Runtime


@dataclass(frozen=True)
class BackendChoice:
    """`vllm` holds the engine's options, and is None for transformers."""

    runtime: Runtime
    vllm: Mapping[str, Any] | None

    @property
    def uses_kernels(self) -> bool:
        return self.vllm is not None or self.runtime.uses_kernels

    def describe(self) -> str:
        return self.runtime.describe() if self.vllm is None else self.runtime.describe("vllm")

    def start(self, base: Path, decoding: Decoding, bundle: Bundle | None) -> TimedBackend:
        # Imported here, which spares a job that finds everything in the store several seconds.
        from upsafe.backends.transformers import TransformersBackend
        from upsafe.backends.vllm import VllmBackend

        if self.vllm is None:
            return TransformersBackend(base, self.runtime, decoding, bundle)
        return VllmBackend(base, self.runtime, decoding, bundle, self.vllm)
