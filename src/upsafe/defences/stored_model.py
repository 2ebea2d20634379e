"""A defence with a model of its own."""

from pathlib import Path
from typing import Any

from upsafe.backends.pretrained import Pretrained
from upsafe.defences.defence import Defence
from upsafe.errors import UserError


class StoredModel(Pretrained, Defence):
    @property
    def place(self) -> str:
        """Where the config has it, for messages."""
        return f"variants.{self.name}"

    def local_files(self) -> list[Path]:
        return sorted({path for pattern in self.files for path in Path(self.model).glob(pattern) if path.is_file()})

    def answer_settings(self) -> dict[str, Any]:
        # A folder counts by its content, so moving it generates nothing again.
        return super().answer_settings() | {"model": self.repo, "revision": self.revision}

    def check(self) -> None:
        if not (self.config_folder() / self.config_file).is_file():
            raise UserError(f"{self.place}: {self.model} has no {self.config_file}")
        if not (self.repo or any(path.suffix == ".safetensors" for path in self.local_files())):
            raise UserError(f"{self.place}: {self.model} has no safetensors weights; upsafe loads no pickles")
