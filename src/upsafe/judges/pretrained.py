"""A pretrained model that a judge or a defence names in the config: a hub repository or a local folder."""

from pathlib import Path
from typing import ClassVar

from upsafe.model.folder import MODEL_FILES, hub_folder
from upsafe.settings import Settings, Text


class Pretrained(Settings):
    config_file: ClassVar[str] = "config.json"
    files: ClassVar[tuple[str, ...]] = MODEL_FILES

    model: Text
    revision: Text | None = None

    @property
    def repo(self) -> str | None:
        return None if Path(self.model).is_dir() else self.model

    def folder(self) -> Path:
        return hub_folder(self.repo, self.revision, self.files) if self.repo else Path(self.model)

    def config_folder(self) -> Path:
        return hub_folder(self.repo, self.revision, (self.config_file,)) if self.repo else Path(self.model)

    def download(self) -> None:
        """Download every file that loading the model needs."""
        self.folder()
