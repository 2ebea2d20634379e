"""A defence with a model of its own: a hub repository, or a folder."""

from pathlib import Path
from typing import Any, ClassVar

from upsafe.defences.defence import Defence
from upsafe.errors import UserError
from upsafe.model.base import MODEL_FILES, hub_folder
from upsafe.settings import Text


class StoredModel(Defence):
    config_file: ClassVar[str] = "config.json"
    files: ClassVar[tuple[str, ...]] = MODEL_FILES

    model: Text
    revision: Text | None = None

    @property
    def repo(self) -> str | None:
        return None if Path(self.model).is_dir() else self.model

    @property
    def place(self) -> str:
        """Where the config has it, for messages."""
        return f"variants.{self.name}"

    def folder(self) -> Path:
        return hub_folder(self.repo, self.revision, self.files) if self.repo else Path(self.model)

    def config_folder(self) -> Path:
        return hub_folder(self.repo, self.revision, (self.config_file,)) if self.repo else Path(self.model)

    def download(self) -> None:
        self.folder()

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
