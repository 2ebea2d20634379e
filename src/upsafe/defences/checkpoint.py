"""Another model, such as a fine-tuned copy of the base, on the study's backend."""

from typing import Literal

from upsafe.backends.backend import Backend
from upsafe.defences.defence import Means
from upsafe.defences.stored_model import StoredModel
from upsafe.settings import Name


class Checkpoint(StoredModel):
    source = "other model"

    name: Name = "checkpoint"
    method: Literal["checkpoint"] = "checkpoint"

    def start(self, means: Means, knob: float | None) -> Backend:
        return means.choice.start(self.folder(), means.decoding, None)
