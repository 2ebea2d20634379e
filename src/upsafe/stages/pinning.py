"""Fetching sources and models' configs before any job has, and recording in the lock what the study leaves open."""

from functools import cache
from pathlib import Path

from upsafe.backends.pretrained import Pretrained
from upsafe.data.fetch import first_sha256
from upsafe.data.records import Reading
from upsafe.data.source import Source
from upsafe.files import copy
from upsafe.model.hub import hub_folder
from upsafe.stages.rows import Reader
from upsafe.stages.sources import read_source
from upsafe.study.lock import HubEntry, Lock
from upsafe.study.paths import DOWNLOADS, STORE, remembered_config
from upsafe.study.schema import Study, named


def source_reader(study: Study, lock: Lock) -> Reader:
    """Reads the sources themselves, for use before any job has."""
    return cache(
        lambda role, name: list(map(vars, _read_and_pin(study, lock, role, named(study.sources(role), name)).records))
    )


def _read_and_pin(study: Study, lock: Lock, role: str, source: Source) -> Reading:
    if not lock.is_open(source):
        return read_source(study, role, lock.pinned(source))
    sha256 = first_sha256(source, STORE / DOWNLOADS)
    # Read first, or a login page in place of the file would be locked in.
    reading = read_source(study, role, source.model_copy(update={"sha256": sha256}))
    lock.record(source, sha256)
    return reading


def fetch_config(lock: Lock, entry: HubEntry) -> Path:
    name = entry.config_file if isinstance(entry, Pretrained) else "config.json"
    folder = hub_folder(str(entry.repo), lock.pinned(entry).revision, (name,))
    if (folder / name).is_file():
        copy(folder / name, remembered_config(str(entry.repo)))
        if lock.is_open(entry):
            lock.record(entry, folder.name)
    return folder
