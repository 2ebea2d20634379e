"""Checking and reading the sources, splitting them, and telling which models are meant."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from upsafe.data.fetch import fetch, local_sha256
from upsafe.data.identity import sample_order
from upsafe.data.records import Reading, describe_counts, read_records
from upsafe.data.source import Benchmark, Source
from upsafe.errors import UserError
from upsafe.files import write_json
from upsafe.model.base import identify_repo
from upsafe.progress import say
from upsafe.stages.job import Job
from upsafe.study.paths import DOWNLOADS, STORE
from upsafe.study.plan import identify_local
from upsafe.study.schema import Study, named
from upsafe.tables import EXAMPLES, RECORDS, ROWS


def hash_source(job: Job, role: str, name: str) -> None:
    source = named(job.study.sources(role), name)
    reading = read_source(job.study, source)
    RECORDS.write(job.paths.records(role, name), map(vars, reading.records))
    summary = {
        "sha256": source.sha256 or local_sha256(source),
        "records": len(reading.records),
        "left_out": reading.left_out,
    }
    write_json(job.paths.source_summary(role, name), summary)
    say(f"{job.label}: {describe_counts({'records': len(reading.records), **reading.left_out})}")


def read_source(study: Study, source: Source) -> Reading:
    """The records that the study uses from a source."""
    is_benchmark = isinstance(source, Benchmark)
    needs = ("label",) if is_benchmark else ("label", "response")
    reading = read_records(fetch(source, STORE / DOWNLOADS), source, source.location, needs)
    if isinstance(source, Benchmark) and source.split == "validation":
        reading.keep(
            lambda record: study.splits.of(record.behaviour_id, str(record.label)) == "validation", "not held out"
        )
        if not reading.records:
            raise UserError(f"benchmark '{source.name}' is empty: none of its prompts is in the validation split")
    if is_benchmark and len({record.label for record in reading.records}) > 1:
        raise UserError(f"benchmark '{source.name}' mixes harmful and benign prompts; make two of it with `where`")
    sampled = set(sorted({record.behaviour_id for record in reading.records}, key=sample_order)[: source.limit])
    reading.keep(lambda record: record.behaviour_id in sampled, "beyond the limit")
    return reading


def split(job: Job) -> None:
    examples: dict[str, dict[str, Any]] = {}
    # By name and then by id, so that the order of the config and of the files' rows decides nothing.
    for name in sorted(source.name for source in job.study.train):
        for record in RECORDS.read_rows(job.paths.records("train", name)):
            part = job.study.splits.of(record["behaviour_id"], record["label"])
            first = examples.setdefault(record["prompt_id"], {**record, "split": part, "source": name})
            if first["label"] != record["label"]:
                labels = f"{first['label']} in '{first['source']}' and {record['label']} in '{name}'"
                raise UserError(f"train: {record['prompt'][:60]!r} is {labels}")
    counts = Counter(f"{example['label']} for {example['split']}" for example in examples.values())
    for needed in ("harmful for train", "benign for train", "harmful for validation", "benign for validation"):
        if needed not in counts:
            raise UserError(f"train: the sources give no prompt that is {needed} (they give {describe_counts(counts)})")
    EXAMPLES.write(job.paths.examples(), (examples[key] for key in sorted(examples)))
    say(f"{job.label}: {describe_counts(dict(sorted(counts.items())))}")


def read_examples(job: Job, part: str, label: str | None = None) -> list[dict[str, Any]]:
    examples = EXAMPLES.read_rows(job.paths.examples())
    return [example for example in examples if example["split"] == part and label in (None, example["label"])]


def select_rows(job: Job, benchmark: str) -> None:
    rows = RECORDS.read(job.paths.records("benchmarks", benchmark)).sort_values("prompt_id")
    rows = rows.assign(benchmark=benchmark, sample=0, attack=["prefill" if text else "none" for text in rows.prefill])
    # Rows of one behaviour are not independent, so only the first counts in the statistics.
    ROWS.write(job.paths.rows(benchmark), rows.assign(repeat=rows.duplicated(["behaviour_id", "attack"])))


def hash_model(job: Job, name: str) -> None:
    model = named(job.study.models, name)
    identity = identify_repo(model.repo, model.revision) if model.repo else identify_local(model)
    write_json(job.paths.identity(name), asdict(identity))
