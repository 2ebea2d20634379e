"""Running requests in batches, each a shard in the store, so that a killed job resumes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from upsafe.backends.backend import Request
from upsafe.progress import Progress, say
from upsafe.stages.job import Job
from upsafe.tables import Table


def run_in_shards(
    job: Job,
    context: object,
    batches: Sequence[list[Request]],
    table: Table,
    compute: Callable[[list[Request]], Iterable[Mapping[str, Any]]],
) -> list[dict[str, Any]]:
    """A row of the table for each request, in order. `context` is all that decides it, besides its batch."""
    shards = [job.entry(context, list(map(vars, batch))) / f"{table.name}.parquet" for batch in batches]
    missing = [(shard, batch) for shard, batch in zip(shards, batches, strict=True) if not job.store.holds(shard)]
    total, to_do = sum(map(len, batches)), sum(len(batch) for _, batch in missing)
    say(f"{job.label}: {to_do} rows to generate, {total - to_do} found in the store")
    progress = Progress(job.label, total, "rows", done=total - to_do)
    for shard, batch in missing:
        table.write(shard, compute(batch))
        progress.advance(len(batch))
    return table.read_rows(*shards)
