"""A peft adapter for the study's model, merged into it."""

from typing import Literal

from upsafe.backends.backend import Backend
from upsafe.defences.defence import Means
from upsafe.defences.stored_model import StoredModel
from upsafe.errors import UserError
from upsafe.files import read_json
from upsafe.model.base import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from upsafe.settings import Name


class Adapter(StoredModel):
    source = "changed base"
    config_file = ADAPTER_CONFIG
    files = (ADAPTER_CONFIG, ADAPTER_WEIGHTS)

    name: Name = "adapter"
    method: Literal["adapter"] = "adapter"

    def check(self) -> None:
        super().check()
        try:
            prefix = read_json(self.config_folder() / ADAPTER_CONFIG).get("num_virtual_tokens")
        except (AttributeError, ValueError) as error:
            raise UserError(f"variants.{self.name}: the {ADAPTER_CONFIG} of {self.model} is damaged") from error
        if prefix:
            raise UserError(f"variants.{self.name}: {self.model} is a learnt prompt, which cannot be merged")

    def start(self, means: Means, knob: float | None) -> Backend:
        from peft import PeftConfig
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        from upsafe.model.adapters import merged

        own = self.folder()
        try:
            config, weights = PeftConfig.from_pretrained(str(own)), load_file(own / ADAPTER_WEIGHTS)
        except (KeyError, OSError, SafetensorError, TypeError, ValueError) as error:
            raise UserError(f"variants.{self.name}: cannot read the adapter in {own}: {error}") from error
        with merged(means.base.folder(), config, weights, means.choice.runtime.dtype, means.scratch) as folder:
            return means.choice.start(folder, means.decoding, None)
