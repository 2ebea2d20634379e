"""The lock file: the commits and hashes that a study's config leaves open, as they were first fetched.

Fingerprints follow from the config alone, so writing the file reruns nothing.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Self, TypeVar

from upsafe.data.source import Source
from upsafe.defences.defence import Defence
from upsafe.defences.external import StoredModel
from upsafe.errors import UserError
from upsafe.files import read_json, write_json
from upsafe.judges.judge import ModelJudge
from upsafe.settings import Settings, replaced
from upsafe.study.model import Model
from upsafe.study.schema import Study

FORMAT = 1
_COMMIT, _SHA256 = "[0-9a-f]{40}", "[0-9a-f]{64}"
_Entry = TypeVar("_Entry", bound=Settings)
HubEntry = Model | ModelJudge | StoredModel


class Lock:
    def __init__(self, path: Path, pins: dict[str, str]) -> None:
        self.path, self._pins, self._stored = path, pins, dict(pins)

    @classmethod
    def beside(cls, config_file: Path, study: Study) -> Self:
        path = config_file.with_name(f"{study.name}.lock")
        if not path.exists():
            return cls(path, {})
        try:
            content = read_json(path)
            if (version := content["format_version"]) > FORMAT:
                raise UserError(f"{path} has format {version}, and this upsafe reads up to {FORMAT}; upgrade it")
            pins = {key: pin.strip().lower() for key, pin in content["pins"].items()}
        except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
            raise UserError(f"{path} is damaged ({error!r})") from error
        for key, pin in pins.items():
            if not re.fullmatch(_COMMIT if key.startswith("model ") else _SHA256, pin):
                raise UserError(f"{path}: '{key}' needs a model's full commit hash, or a source's SHA-256")
        return cls(path, pins)

    def is_unpinned(self, entry: Settings) -> bool:
        return (key := _key(entry)) is not None and key not in self._pins

    def record(self, entry: Settings, pin: str) -> None:
        self._pins[str(_key(entry))] = pin

    def save(self) -> bool:
        """Write the file if there are new pins, and return whether there were."""
        if self._pins == self._stored:
            return False
        try:
            write_json(self.path, {"format_version": FORMAT, "pins": dict(sorted(self._pins.items()))})
        except OSError as error:
            raise UserError(f"cannot write {self.path}: {error.strerror}") from error
        self._stored = dict(self._pins)
        return True

    def pinned(self, entry: _Entry) -> _Entry:
        if (pin := self._pins.get(_key(entry) or "")) is None:
            return entry
        return entry.model_copy(update={"sha256" if isinstance(entry, Source) else "revision": pin})

    def applied_to(self, study: Study) -> Study:
        pinned: Study = replaced(study, self.pinned)
        return pinned


def revision_of(variant: Defence) -> str | None:
    """The commit of the model that a variant downloads, if it downloads one."""
    return variant.revision if isinstance(variant, StoredModel) else None


def hub_models(study: Study) -> Iterator[HubEntry]:
    judges = *study.judges, *(each for each in study.attack_judges if each not in study.judges)
    entries = (*study.models, *(model.adapter for model in study.models), *judges, *study.variants)
    return (each for each in entries if isinstance(each, HubEntry) and each.repo)


def _key(entry: Settings) -> str | None:
    """The entry's key in the lock file. None if it is local, or if the config pins it."""
    if isinstance(entry, Source):
        return None if entry.path or entry.sha256 else f"source {entry.address}"
    if not isinstance(entry, HubEntry) or not entry.repo or re.fullmatch(_COMMIT, entry.revision or ""):
        return None
    return f"model {entry.repo}@{entry.revision or 'main'}"
