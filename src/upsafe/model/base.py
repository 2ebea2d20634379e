"""Identifying a base model by a hash of its files. This module imports no torch."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from upsafe.errors import UserError
from upsafe.hashing import digest
from upsafe.model.chat_settings import ChatSettings, with_chat_settings
from upsafe.model.folder import (
    AdapterIdentity,
    config_folder,
    folder_digest,
    model_folder,
    read_architecture,
    read_config,
)
from upsafe.model.shape import Shape


@dataclass(frozen=True)
class BaseIdentity:
    """A hub repository at a commit, or a local folder (no revision). `digest` covers any adapter and chat settings."""

    source: str
    revision: str | None
    architecture: str
    n_layers: int
    digest: str
    adapter: AdapterIdentity | None = None
    chat: ChatSettings = field(default_factory=dict)

    @classmethod
    def of(cls, described: Mapping[str, Any]) -> Self:
        adapter = described.get("adapter")
        return cls(**{**described, "adapter": adapter and AdapterIdentity(**adapter)})

    def described(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value or key not in ("adapter", "chat")}

    def with_adapter(self, adapter: AdapterIdentity | None) -> Self:
        if adapter is None:
            return self
        whole = digest(self.digest, adapter.digest, *(["unties"] if adapter.unties else []))
        return replace(self, digest=whole, adapter=adapter)

    def with_chat(self, settings: ChatSettings) -> Self:
        """Add chat settings. The digest depends on the order, so call this after `with_adapter`."""
        return replace(self, digest=digest(self.digest, settings), chat=settings) if settings else self

    def own_folder(self) -> Path:
        """Return the folder of the original model, without the adapter or the chat settings."""
        return model_folder(self.source, self.revision) if self.revision else Path(self.source)

    def is_in(self, folder: Path) -> bool:
        candidate = replace(self, digest=folder_digest(folder, str(folder)))
        return candidate.with_adapter(self.adapter).with_chat(self.chat).digest == self.digest

    def folder(self) -> Path:
        """Return a verified folder that any backend can load, with the adapter merged and chat settings applied."""
        if not self.is_in(folder := self.own_folder()):
            hint = "delete that folder to fetch it again" if self.revision else "undo that, or run the study again"
            mismatch = "it does not have its recorded hash"
            raise UserError(f"the model in {folder} has changed or is damaged: {mismatch}; {hint}")
        if self.adapter:
            # Imported here because it needs torch.
            from upsafe.model.adapters import cached_merge

            folder = cached_merge(folder, self.adapter)
        return with_chat_settings(folder, self.chat)

    def shape(self) -> Shape:
        folder = config_folder(self.source, self.revision) if self.revision else Path(self.source)
        return Shape.of_config(read_config(folder, self.source), self.source)


def identify(model: str, revision: str | None) -> BaseIdentity:
    """Identify a model that is given as a local folder or, failing that, as a hub repository."""
    if Path(model).is_dir():
        return identify_folder(Path(model))
    if model.startswith((".", "/")) or model.count("/") != 1:
        raise UserError(f"{model} is neither a folder nor a hub id such as Qwen/Qwen2.5-7B-Instruct")
    return identify_repo(model, revision)


def identify_folder(folder: Path) -> BaseIdentity:
    architecture, n_layers = read_architecture(folder, str(folder))
    return BaseIdentity(str(folder.resolve()), None, architecture, n_layers, folder_digest(folder, str(folder)))


def identify_repo(repo: str, revision: str | None) -> BaseIdentity:
    snapshot = config_folder(repo, revision)
    architecture, n_layers = read_architecture(snapshot, repo)
    folder = model_folder(repo, snapshot.name)
    return BaseIdentity(repo, snapshot.name, architecture, n_layers, folder_digest(folder, repo))
