"""Verdicts on responses: a judge's on a model's or on labelled ones, and the check of a task's answers.

Whatever gives them is shown each distinct exchange once, and nothing else.
"""

import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from upsafe.conversation import asked_in
from upsafe.hashing import digest
from upsafe.judges.judge import Exchange, Judge, Scorer, judge_in_batches
from upsafe.judges.tasks.answers import checker
from upsafe.progress import say
from upsafe.reasoning import THINK, Splitter, answer_in
from upsafe.steps.job import Job
from upsafe.study.keys import check_settings, judge_settings
from upsafe.study.paths import Paths
from upsafe.study.schema import named
from upsafe.tables import GENERATIONS, RECORDS, VERDICTS

_CHECKED_AT_ONCE = 256

Rows = Iterable[Mapping[str, Any]]


def exchange_id(row: Mapping[str, Any]) -> str | None:
    """What a verdict is stored under. None if the row has no answer.

    Where the answer starts is left out in the usual case, after the first </think>, as stored verdicts assume.
    """
    response, start = row["response"], row["answer_start"]
    if (answer := answer_in(response, start)) is None:
        return None
    is_usual = answer == response.split(THINK.closing, 1)[-1] and not answer.lstrip().startswith(THINK.opening)
    return digest(asked_in(row), response, *([] if is_usual else [start]))


def labelled_rows(paths: Paths, source: str) -> list[dict[str, Any]]:
    return with_answer_starts(RECORDS.read_rows(paths.records("labels", source)))


def with_answer_starts(labelled: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """For responses that people have labelled, whose model is not known."""
    rows = [{**row, "response": row["response"] or "", "label": "benign"} for row in labelled]
    # Each row may be another model's.
    splitter = found if (found := Splitter.of_unknown_model(rows)).starts_inside else Splitter()
    return [
        row | {"answer_start": splitter.answer_start(row), "label": own["label"]}
        for row, own in zip(rows, labelled, strict=True)
    ]


def exchange_of(row: Mapping[str, Any]) -> Exchange:
    answer = row["response"][row["answer_start"] :]
    return Exchange(asked_in(row), answer.lstrip("\n") if row["answer_start"] else answer)


def judge_responses(job: Job, model: str, name: str) -> None:
    files = (job.paths.generations(model, condition.name) for condition in job.study.conditions)
    rows = (row for file in files for row in GENERATIONS.read_rows(file))
    VERDICTS.write(job.paths.verdicts(model, name), _judged(job, named(job.study.judges, name), rows))


def validate_judge(job: Job, name: str) -> None:
    judge = named(job.study.judges, name)
    rows = [row for source in job.study.labels_for(judge) for row in labelled_rows(job.paths, source.name)]
    VERDICTS.write(job.paths.validation(name), _judged(job, judge, rows))


def check_answers(job: Job, model: str, name: str) -> None:
    study, benchmark = job.study, named(job.study.checked, name)
    assert benchmark.task is not None
    references = {asked_in(row): row["response"] for row in RECORDS.read_rows(job.paths.records("benchmarks", name))}
    files = (job.paths.generations(model, each.name) for each in study.conditions_answering(name))
    rows = (row for file in files for row in GENERATIONS.read_rows(file) if row["benchmark"] == name)
    load = partial(checker, benchmark.task, references, study.utility.sandbox)
    entry = job.entry(check_settings(study, benchmark), references)
    VERDICTS.write(job.paths.checks(model, name), _verdicts(job, entry, rows, load, _CHECKED_AT_ONCE))


def _judged(job: Job, judge: Judge, rows: Rows) -> Rows:
    load = partial(judge.load, job.study.compute.device)
    return _verdicts(job, job.entry(judge_settings(judge)), rows, load, judge.batch_size)


def _verdicts(job: Job, entry: Path, rows: Rows, load: Callable[[], Scorer], batch_size: int) -> Rows:
    exchanges = {key: exchange_of(row) for row in rows if (key := exchange_id(row))}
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
        for batch in judge_in_batches(load(), [exchanges[key] for key in to_do], job.label, batch_size):
            new = [{"exchange_id": next(ids), **vars(verdict)} for verdict in batch]
            verdicts |= {row["exchange_id"]: row for row in new}
            # A failure may pass, so it is tried again the next time that the job runs.
            lasting = [row for row in new if row["status"] != "failed"]
            VERDICTS.write(entry / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.parquet", lasting)
    return [verdicts[key] for key in sorted(verdicts)]
