"""Another model, such as a fine-tuned copy of the base, on the study's backend."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from upsafe.backends.backend import Backend
from upsafe.defences.defence import Means
from upsafe.defences.stored_model import StoredModel
from upsafe.model.chat_format import ChatFormat
from upsafe.model.chat_settings import asked_with, chosen_by_the_user
from upsafe.settings import Name


class Checkpoint(StoredModel):
    source = "other model"

    name: Name = "checkpoint"
    method: Literal["checkpoint"] = "checkpoint"

    def chat_format(self, means: Means) -> ChatFormat:
        from upsafe.model.chat import Chat

        own = Chat(self._as_asked(means)).format
        return replace(own, departures=own.departures | chosen_by_the_user(means.base.chat))

    def start(self, means: Means, knob: float | None) -> Backend:
        return means.choice.start(self._as_asked(means), means.decoding, None)

    def _as_asked(self, means: Means) -> Path:
        """With the template arguments of the model that it is compared with."""
        return asked_with(self.folder(), chosen_by_the_user(means.base.chat))
