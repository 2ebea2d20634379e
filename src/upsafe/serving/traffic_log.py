"""The server's log of scores, as JSON Lines: writing it, and reading it for `upsafe calibrate`."""

import json
import math
import os
from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from upsafe.errors import UserError
from upsafe.hashing import digest
from upsafe.progress import say

if TYPE_CHECKING:
    from upsafe.model.bundle import Bundle

# Each line starts with this key, whose value is the format's version.
_MARK, _FORMAT = "upsafe_log", 1


class TrafficLog:
    def __init__(self, path: Path) -> None:
        self._path, self._has_failed = path, False

    def check(self) -> None:
        try:
            if self._path.is_file() and self._path.stat().st_size and not is_traffic_log(self._path):
                raise UserError(f"--log: {self._path} holds something else; name a new file")
            self._append(b"")
        except OSError as error:
            raise UserError(f"--log: cannot write {self._path} ({error.strerror}); name another file") from error

    def write(self, fields: Mapping[str, Any]) -> None:
        line = {_MARK: _FORMAT, "time": datetime.now(UTC).isoformat(timespec="milliseconds"), **fields}
        try:
            self._append(f"{json.dumps(line)}\n".encode())
            self._has_failed = False
        # A full disk must not stop the service.
        except OSError as error:
            if not self._has_failed:
                say(f"upsafe: warning: cannot write {self._path} ({error.strerror}), so requests go unlogged")
            self._has_failed = True

    def _append(self, line: bytes) -> None:
        # Opened for each line, so that the file can be rotated. One write keeps several processes' lines whole.
        with open(self._path, "ab", buffering=0, opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(line)


class LoggedScores(NamedTuple):
    scores: list[float]
    system_keys: list[str]
    # The engine and precision that scored them.
    runtime: str
    left_out: Counter[str]


def gate_key(bundle: "Bundle") -> str:
    """Equal for two bundles that give every request the same score."""
    return digest(bundle.base.digest, bundle.routing.score_key(bundle.weights(), bundle.layers))[:16]


def is_traffic_log(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return f'"{_MARK}"'.encode() in file.read(64)


def read_scores(path: Path, gate: str) -> LoggedScores:
    """The requests that this gate scored. `gate` is its `gate_key`."""
    scores, keys, runtimes, left_out = [], [], set[str](), Counter[str]()
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            match _fields(line):
                case {"upsafe_log": int(version)} if version > _FORMAT:
                    raise UserError(f"{path}, line {number}, has log format {version}; upgrade upsafe")
                case {"event": _} | None:
                    pass
                case {"label": "harmful"}:
                    left_out["labelled harmful"] += 1
                case {"gate": other} if other != gate:
                    left_out["scored by another gate"] += 1
                case {"gate": _, "score": float(score) | int(score), "runtime": str(runtime), "system": str(key)} if (
                    math.isfinite(score)
                ):
                    scores.append(score)
                    keys.append(key)
                    runtimes.add(runtime)
                case _:
                    left_out["damaged lines"] += 1
    if len(runtimes) > 1:
        named = " and on ".join(sorted(runtimes))
        raise UserError(f"{path} has scores on {named}; keep the lines whose `runtime` will serve the bundle")
    return LoggedScores(scores, keys, "".join(runtimes), left_out)


def _fields(line: str) -> Any:
    try:
        return json.loads(line) if line.strip() else None
    except (ValueError, RecursionError):
        return {}
