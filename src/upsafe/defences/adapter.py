"""A peft adapter for the study's model, merged into it."""

from typing import ClassVar, Literal

from upsafe.backends.backend import Backend
from upsafe.defences.defence import Means
from upsafe.defences.stored_model import StoredModel
from upsafe.errors import UserError
from upsafe.files import read_json
from upsafe.model.base import ADAPTER_CONFIG, ADAPTER_FILES, ADAPTER_WEIGHTS
from upsafe.settings import Name


class Adapter(StoredModel):
    source = "changed base"
    config_file = ADAPTER_CONFIG
    files: ClassVar[tuple[str, ...]] = (ADAPTER_CONFIG, ADAPTER_WEIGHTS)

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

    def start(self, means: Means, knob: float | None) -> Backend:
        from upsafe.model.adapters import merged, read_adapter

        with merged(
            means.base.folder(), *read_adapter(self.folder()), means.choice.runtime.dtype, means.scratch
        ) as folder:
            return means.choice.start(folder, means.decoding, None)


class ModelAdapter(Adapter):
    """One that is part of the study's model, and so of every condition."""

    # Its tokenizer is only checked against the base's.
    files = (*ADAPTER_FILES, "tokenizer.json")

    @property
    def place(self) -> str:
        return "a model's adapter"
