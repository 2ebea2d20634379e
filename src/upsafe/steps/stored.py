"""Putting a job's work into the store so that a killed job resumes: requests in shards, and trained weights."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any

from upsafe.backends.backend import Request, Response, keys_of
from upsafe.errors import UserError
from upsafe.files import PARTIAL_SUFFIX, locked, read_json, write_json
from upsafe.hashing import file_sha256
from upsafe.model.chat_format import ChatFormat
from upsafe.model.folder import folder_digest
from upsafe.progress import Progress, say
from upsafe.steps.context import JobContext
from upsafe.store import record_seconds
from upsafe.study.paths import Trained
from upsafe.tables import LOSSES, Table

if TYPE_CHECKING:
    from torch import Tensor


def run_in_shards(
    job: JobContext,
    context: object,
    chat: ChatFormat,
    batches: Sequence[list[Request]],
    table: Table,
    compute: Callable[[list[Request]], Iterable[Mapping[str, Any]]],
    verb: str = "generate",
    spared: Sequence[bool] = (),
) -> list[dict[str, Any]]:
    """Return a row for each request, and store each batch's rows. `context` is all else that decides them.

    A forced job still takes the `spared` batches from the store.
    """
    shards = [job.store_folder(*shard_key(context, chat, batch)) / f"{table.name}.parquet" for batch in batches]
    wanted = zip(shards, batches, spared or repeat(False), strict=False)
    missing = [(shard, batch) for shard, batch, is_spared in wanted if not job.store.holds(shard, is_spared)]
    total, to_do = sum(map(len, batches)), sum(len(batch) for _, batch in missing)
    say(f"{job.label}: {to_do} rows to {verb}, {total - to_do} found in the store")
    progress = Progress(job.label, total, "rows", done=total - to_do)
    for shard, batch in missing:
        started, rows = time.monotonic(), list(compute(batch))
        record_seconds(shard.parent, time.monotonic() - started)
        table.write(shard, rows)
        progress.advance(len(batch))
    return table.read_rows(*shards)


def shard_key(context: object, chat: ChatFormat, batch: Sequence[Request]) -> list[Any]:
    asked = keys_of(batch)
    return [context, asked, *chat.key(asked)]


def answer_rows(responses: Iterable[Response], runtime: str) -> list[dict[str, Any]]:
    return [{**vars(response), "runtime": runtime} for response in responses]


def train_once(job: JobContext, stored: Trained, train: Callable[[], None]) -> None:
    """Call `train` unless the store has its weights. Those are only read, since a colleague may own the files."""
    if job.store.holds(stored.summary) and not _is_intact(stored):
        say(f"{job.label}: the stored weights in {stored.folder} are damaged, so they are trained again")
        stored.summary.unlink(missing_ok=True)
    # A kill can leave a checkpoint beside finished work.
    is_finished = job.store.holds(stored.summary) and not stored.checkpoint.exists()
    with nullcontext() if is_finished else claimed(stored.folder, job.label):
        if job.store.holds(stored.summary):
            say(f"{job.label}: found in the store")
        else:
            # A forced job starts over.
            if not job.store.holds(stored.checkpoint):
                stored.checkpoint.unlink(missing_ok=True)
            train()
        if not is_finished:
            stored.checkpoint.unlink(missing_ok=True)


def checked_weights(trained: Trained) -> Path:
    if not _is_intact(trained):
        raise UserError(f"{trained.weights} is damaged: it does not have its recorded hash; delete it and run again")
    return trained.weights


def _is_intact(trained: Trained) -> bool:
    try:
        if "model" in (summary := read_json(trained.summary)):
            return bool(folder_digest(trained.folder / "model", "") == summary["model"]["digest"])
        return bool(file_sha256(trained.weights) == summary["weights_sha256"])
    except (FileNotFoundError, UserError, ValueError):
        return False


@contextmanager
def claimed(entry: Path, label: str) -> Iterator[None]:
    """Wait for any other job that is writing this entry, then remove the partial files of killed jobs."""
    waiting = f"{label}: waiting for another job that trains the same weights in {entry}"
    with locked(entry / ".lock", lambda: say(waiting)):
        # Safetensors writes to a temporary file of its own.
        for leftover in (*entry.glob(f"*{PARTIAL_SUFFIX}"), *entry.glob(".tmp*")):
            leftover.unlink(missing_ok=True)
        yield


def store_trained(
    stored: Trained,
    weights: "Mapping[str, Tensor]",
    summary: Mapping[str, Any],
    seconds: float,
    losses: Sequence[Mapping[str, Any]] = (),
) -> None:
    """The summary is written last, so its presence shows that the other files are complete."""
    from upsafe.model.bundle import save_weights

    stored.summary.unlink(missing_ok=True)  # An old summary would make half-written weights look complete.
    save_weights(stored.weights, weights)
    record_seconds(stored.folder, seconds)
    if losses:
        LOSSES.write(stored.losses, losses)
    write_json(stored.summary, {**summary, "weights_sha256": file_sha256(stored.weights)})
