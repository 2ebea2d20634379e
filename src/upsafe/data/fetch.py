"""Getting a source's file, and refusing it unless it has the expected hash."""

import os
import shutil
import uuid
from pathlib import Path

from upsafe.data.source import Source
from upsafe.errors import UserError, gated
from upsafe.files import atomic
from upsafe.hashing import file_sha256

MIRROR_VARIABLE = "UPSAFE_DATA_MIRROR"


def local_sha256(source: Source) -> str:
    """The hash of a local source's file, checked against the config's if it gives one."""
    assert source.path is not None
    try:
        return _checked_sha256(source, source.path)
    except OSError as error:
        raise UserError(f"source '{source.name}': {source.path}: {error.strerror}") from error


def fetch(source: Source, downloads: Path) -> Path:
    """A checked copy of the source's file: the local one, an earlier download, the mirror's, or a new download."""
    if source.path:
        local_sha256(source)
        return source.path
    assert source.sha256 is not None
    kept = downloads / source.sha256
    if kept.is_file() and file_sha256(kept) == source.sha256:
        return kept
    if mirrored := _find_in_mirror(source):
        return mirrored
    with atomic(kept) as partial:
        _download(source, partial)
        _checked_sha256(source, partial)
    return kept


def first_sha256(source: Source, downloads: Path) -> str:
    """Downloads a source whose hash is not known yet, to where `fetch` will find it by that hash."""
    arrived = downloads / f".{uuid.uuid4().hex}"
    with atomic(arrived) as partial:
        _download(source, partial)
    sha256 = file_sha256(arrived)
    arrived.replace(downloads / sha256)
    return sha256


def _checked_sha256(source: Source, path: Path) -> str:
    found = file_sha256(path)
    if source.sha256 and found != source.sha256:
        raise UserError(
            f"source '{source.name}': {source.location} has SHA-256 {found}, but {source.sha256} is expected"
        )
    return found


def _find_in_mirror(source: Source) -> Path | None:
    if not (folder := os.environ.get(MIRROR_VARIABLE)):
        return None
    if not Path(folder).is_dir():
        raise UserError(f"{MIRROR_VARIABLE} names {folder}, which is not a folder")
    files = [path for path in Path(folder).rglob("*") if path.is_file() and os.access(path, os.R_OK)]
    # The likeliest first, so that a large mirror is seldom read in full.
    files.sort(key=lambda path: (path.name != Path(source.location).name, path.stat().st_size))
    return next((path for path in files if file_sha256(path) == source.sha256), None)


def _download(source: Source, target: Path) -> None:
    import huggingface_hub
    import pooch
    from huggingface_hub.errors import GatedRepoError

    try:
        if source.dataset and source.file:
            cached = huggingface_hub.hf_hub_download(
                source.dataset, source.file, repo_type="dataset", revision=source.revision
            )
            shutil.copyfile(cached, target)
        else:
            pooch.HTTPDownloader(timeout=60)(source.url, str(target), None)
    except GatedRepoError as error:
        raise gated(f"source '{source.name}'", f"datasets/{source.dataset}") from error
    # The two clients share no base class for their network errors. Their messages may quote a URL's token.
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        cure = f"put the file in a folder and name that in {MIRROR_VARIABLE}" if source.sha256 else "give its `path`"
        raise UserError(
            f"source '{source.name}': cannot download {source.location} "
            f"({f'HTTP {status}' if status else type(error).__name__}); with no network, {cure}"
        ) from error
