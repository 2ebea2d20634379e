"""A dial's score of each prompt. It is read on the base model, and nothing is generated."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from upsafe.backends.backend import Decoding, Request
from upsafe.backends.transformers import TransformersBackend
from upsafe.model.bundle import Bundle
from upsafe.model.runtime import Runtime


class Scorer:
    def __init__(self, base: Path, runtime: Runtime, bundle: Bundle) -> None:
        self._backend = TransformersBackend(base, runtime, Decoding(max_new_tokens=1))
        self._score = partial(bundle.routing.engagement_scores, self._backend.model, bundle.weights(), bundle.layers)

    def scores(self, requests: Sequence[Request]) -> list[float | None]:
        """Of one batch. None for a prompt that is too long for the model."""
        return self._backend.scores(requests, self._score)
