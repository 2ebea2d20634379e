"""Hashes of files and settings, and deterministic pseudo-random numbers derived from hashes."""

import hashlib
import json
import os
import time
from contextlib import suppress
from pathlib import Path

_LARGE_BYTES = 2**20
# A file this recent is always hashed again: two writes within one clock tick have the same timestamps.
_COARSEST_CLOCK_SECONDS = 2


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_state(path: Path) -> tuple[int, ...]:
    """Return file metadata that changes with every write, even one that restores the old content."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def remembered_sha256(path: Path) -> str:
    """Hash a file. A large file's hash is cached on disk until the file changes, which keeps dry runs fast."""
    status = path.stat()
    if status.st_size < _LARGE_BYTES or time.time() - status.st_ctime < _COARSEST_CLOCK_SECONDS:
        return file_sha256(path)
    memo = cache_folder() / "hashes" / digest(str(path.resolve()), file_state(path))
    with suppress(OSError):
        if len(sha256 := memo.read_text(encoding="ascii")) == 64:
            return sha256
    sha256 = file_sha256(path)
    # The cache may be full, or read-only on a compute node.
    with suppress(OSError):
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_text(sha256, encoding="ascii")
    return sha256


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "upsafe")


def digest(*parts: object) -> str:
    """A 128-bit hash of JSON-like values. Stored ids and keys depend on it, so it must never change."""
    text = json.dumps(parts, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def unit_interval(*parts: object) -> float:
    """Map the values to a uniformly distributed number in [0, 1). The same values always give the same number."""
    return int(digest(*parts)[:13], 16) / 16**13
