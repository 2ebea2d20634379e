"""A peft adapter for the study's model, merged into it."""

from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from upsafe.backends.backend import Backend
from upsafe.defences.defence import Means
from upsafe.defences.stored_model import StoredModel
from upsafe.errors import UserError
from upsafe.files import read_json
from upsafe.model.base import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from upsafe.model.chat_format import ChatFormat
from upsafe.model.chat_settings import CHAT_FILES, asked_with, chosen_by_the_user, of_adapter, write_into
from upsafe.settings import Name


class Adapter(StoredModel):
    source = "changed base"
    config_file = ADAPTER_CONFIG
    files: ClassVar[tuple[str, ...]] = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, *CHAT_FILES, "tokenizer.json")

    name: Name = "adapter"
    method: Literal["adapter"] = "adapter"

    def check(self) -> None:
        super().check()
        try:
            prefix = read_json(self.config_folder() / ADAPTER_CONFIG).get("num_virtual_tokens")
        except (AttributeError, ValueError) as error:
            raise UserError(f"{self.place}: the {ADAPTER_CONFIG} of {self.model} is damaged") from error
        if prefix:
            raise UserError(f"{self.place}: {self.model} is a learnt prompt, which cannot be merged")

    def keyed_files(self) -> list[Path]:
        """The others count through `chat_format`, and only if they change something."""
        return [path for path in self.local_files() if path.name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)]

    def chat_format(self, means: Means) -> ChatFormat:
        from upsafe.model.adapters import unties
        from upsafe.model.chat import Chat

        base, settings = means.base.folder(), self._chat_settings(means)
        own = Chat(asked_with(base, settings)).format if settings else means.chat
        changes = settings | ({"unties": True} if unties(self.folder(), base) else {})
        return replace(own, departures=own.departures | changes)

    def start(self, means: Means, knob: float | None) -> Backend:
        from upsafe.model.adapters import merged, read_adapter

        dtype = means.choice.runtime.dtype
        with merged(means.base.folder(), *read_adapter(self.folder()), dtype, means.scratch) as folder:
            write_into(folder, self._chat_settings(means))
            return means.choice.start(folder, means.decoding, None)

    def _chat_settings(self, means: Means) -> dict[str, Any]:
        own = of_adapter(self.folder(), means.base.folder())
        return own | chosen_by_the_user(means.base.chat) if own else {}


class ModelAdapter(Adapter):
    """One that is part of the study's model, and so of every condition."""

    @property
    def place(self) -> str:
        return "a model's adapter"
