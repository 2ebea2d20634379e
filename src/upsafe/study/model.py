"""A base model, as a study names it."""

from functools import partial
from pathlib import Path
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from upsafe.defences.adapter import ModelAdapter
from upsafe.defences.dial import Dial
from upsafe.model.base import AdapterIdentity, BaseIdentity, identify_folder, identify_repo
from upsafe.settings import Count, Name, Settings
from upsafe.store import remembered_sha256
from upsafe.study.paths import STORE


def _by_name(adapter: object) -> object:
    return {"model": adapter} if isinstance(adapter, str) else adapter


class Model(Settings):
    name: Name
    repo: str | None = None
    revision: str | None = None
    path: Path | None = None
    adapter: Annotated[ModelAdapter | None, BeforeValidator(_by_name)] = None
    reasoning: bool = False
    reasoning_tokens: Count = 10240
    layers_from: Name | None = None
    published_layers: tuple[Annotated[int, Field(ge=0)], ...] = ()
    use_published_layers: bool = False

    @model_validator(mode="after")
    def _has_one_location(self) -> Self:
        if (self.repo is None) == (self.path is None) or (self.path and self.revision):
            raise ValueError("needs either a repo, with an optional revision, or a path")
        return self

    @model_validator(mode="after")
    def _has_one_source_of_layers(self) -> Self:
        if self.use_published_layers and (self.layers_from or not self.published_layers):
            raise ValueError("use_published_layers needs published_layers, and no layers_from")
        return self

    def identity(self) -> BaseIdentity:
        """With its adapter. A hub model is fetched for that."""
        own = self.local_identity() or identify_repo(str(self.repo), self.revision)
        return own.with_adapter(AdapterIdentity.of(self.adapter.folder())) if self.adapter else own

    def local_identity(self) -> BaseIdentity | None:
        return identify_folder(self.path, partial(remembered_sha256, STORE)) if self.path else None

    def pinned_layers(self, dial: Dial) -> list[int]:
        """Empty if a scan chooses them."""
        published = self.published_layers if self.use_published_layers and not dial.random_layers else ()
        return sorted(set(dial.layers or published))
