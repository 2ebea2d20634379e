"""Content hashes: of files, of settings, and as evenly spread numbers."""

import hashlib
import json
from pathlib import Path


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(*parts: object) -> str:
    """A 128-bit hash of JSON-like values. Stored ids and keys depend on it, so it must never change."""
    text = json.dumps(parts, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def unit_interval(*parts: object) -> float:
    """A number in [0, 1) that follows from the values alone."""
    return int(digest(*parts)[:13], 16) / 16**13
