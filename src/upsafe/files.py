"""Atomic file writes, so that a killed job never leaves a partial file."""

import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from upsafe.errors import UserError

BUNDLE_JSON, BUNDLE_WEIGHTS = "bundle.json", "weights.safetensors"
PARTIAL_SUFFIX = ".partial"
# `atomic` calls these before it commits a file. Each raises if the job's results can no longer be trusted.
CHECKS_BEFORE_WRITING: list[Callable[[], None]] = []


def timestamped_name(suffix: str) -> str:
    return f"{time.time_ns()}-{uuid.uuid4().hex[:8]}{suffix}"


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once the block succeeds."""
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        for check in CHECKS_BEFORE_WRITING:
            check()
        partial.replace(path)
    except OSError as error:
        # Report the real path: the error names either no file or the temporary one.
        if error.filename is None or str(error.filename) == str(partial):
            error.filename = str(path)
        raise
    finally:
        with suppress(OSError):
            partial.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path, may_be_made_meanwhile: bool = False) -> Iterator[Path]:
    """Create and yield a temporary folder, and rename it to `path` once the block succeeds."""
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        partial.mkdir(parents=True)
        yield partial
        partial.rename(path)
    except OSError as error:
        if not (may_be_made_meanwhile and path.is_dir()):
            raise UserError(f"cannot write {path}: {error.strerror}") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def copy(source: Path, target: Path) -> None:
    with atomic(target) as partial:
        shutil.copyfile(source, partial)


def link_or_copy(source: Path, target: Path) -> None:
    """Hard-link a file to save space, or copy it if that fails. Linked files share their modification time."""
    with atomic(target) as partial:
        try:
            partial.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, partial)


@contextmanager
def locked(path: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Hold a lock that other jobs respect. `on_wait` is called first if one of them has it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A soft lock is a file that a killed job would leave behind for ever. An older filelock, such as the one that
    # came with torch on a GPU machine, neither falls back to one nor takes this option.
    lock = FileLock(path, fallback_to_soft=False) if hasattr(FileLock, "fallback_to_soft") else FileLock(path)
    with ExitStack() as held:
        # Some cluster file systems have no locks. The work then goes on without one.
        with suppress(OSError, NotImplementedError):
            try:
                held.enter_context(lock.acquire(blocking=False))
            except Timeout:
                on_wait()
                held.enter_context(lock.acquire())
        yield
