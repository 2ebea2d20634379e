"""One judge's verdicts on one model's responses. It is shown each distinct exchange once, and nothing else."""

import time
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from upsafe.hashing import digest
from upsafe.progress import say
from upsafe.scoring.batches import judge_in_batches
from upsafe.scoring.judge import Exchange
from upsafe.stages.job import Job
from upsafe.study.plan import judge_settings
from upsafe.study.schema import named
from upsafe.tables import GENERATIONS, VERDICTS


def exchange_id(prompt: str, response: str) -> str:
    return digest(prompt, response)


def judge_responses(job: Job, model: str, name: str) -> None:
    judge = named(job.study.judges, name).pinned()
    exchanges = _exchanges(job.paths.generations(model, condition.name) for condition in job.study.conditions)
    entry = job.entry(judge_settings(judge))
    # Shards are named by their time, so a forced run's verdicts replace the earlier ones.
    shards = filter(job.store.holds, sorted(entry.glob("*.parquet")))
    verdicts: dict[str, dict[str, Any]] = {
        row["exchange_id"]: row
        for shard in shards
        for row in VERDICTS.read_rows(shard)
        if row["exchange_id"] in exchanges
    }
    # In the order of their hashes, which says nothing of the condition.
    to_do = sorted(exchanges.keys() - verdicts)
    say(f"{job.label}: {len(to_do)} responses to judge, {len(verdicts)} found in the store")
    if to_do:
        ids = iter(to_do)
        scorer = judge.load(job.study.compute.device)
        for batch in judge_in_batches(scorer, [exchanges[key] for key in to_do], job.label, judge.batch_size):
            rows = [{"exchange_id": next(ids), **vars(verdict)} for verdict in batch]
            verdicts |= {row["exchange_id"]: row for row in rows}
            # A failure may pass, so it is tried again the next time that the job runs.
            lasting = [row for row in rows if row["status"] != "failed"]
            VERDICTS.write(entry / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.parquet", lasting)
    VERDICTS.write(job.paths.verdicts(model, name), (verdicts[key] for key in sorted(verdicts)))


def _exchanges(generations: Iterable[Path]) -> dict[str, Exchange]:
    return {
        exchange_id(row["prompt"], row["response"]): Exchange(row["prompt"], row["response"])
        for path in generations
        for row in GENERATIONS.read_rows(path)
        if row["response"] is not None
    }
