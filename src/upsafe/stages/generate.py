"""Answering every benchmark under one condition. Each batch is a shard in the store, so a killed job resumes."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from upsafe.backends.backend import Request
from upsafe.backends.transformers import TransformersBackend, uses_kernel
from upsafe.defences.upsafe import Upsafe
from upsafe.errors import UserError
from upsafe.files import read_json
from upsafe.hashing import digest
from upsafe.kernels.source import source_digest
from upsafe.model.bundle import Bundle
from upsafe.progress import Progress, say
from upsafe.stages.job import Job
from upsafe.study.schema import named
from upsafe.tables import ANSWERS, GENERATIONS, ROWS

_Rows = list[dict[str, Any]]


def generate_responses(job: Job, model: str, name: str) -> None:
    condition, base, runtime = named(job.study.conditions, name), job.base(model), job.runtime()
    variant, decoding = condition.variant, job.study.generation
    bundle = Bundle.open(job.paths.bundle(model, variant.name)) if isinstance(variant, Upsafe) else None
    context = [
        bundle.key if bundle else base.digest,
        _checked_kernel(job) if bundle and uses_kernel(runtime) else None,
        variant.answer_settings(),
        condition.knob,
        decoding.model_dump(exclude={"batch_size"}),
        runtime.key,
    ]

    @cache
    def backend() -> TransformersBackend:
        return TransformersBackend(base.folder(), runtime, decoding, bundle)

    batches = list(_batches(job))
    requests = [[_request(job, row) for row in batch] for batch in batches]
    shards = [job.entry(context, list(map(vars, batch))) / "answers.parquet" for batch in requests]
    missing = [(shard, batch) for shard, batch in zip(shards, requests, strict=True) if not job.store.holds(shard)]
    total, to_do = sum(map(len, batches)), sum(len(batch) for _, batch in missing)
    say(f"{job.label}: {to_do} rows to generate, {total - to_do} found in the store")
    progress = Progress(job.label, total, "rows", done=total - to_do)
    for shard, batch in missing:
        responses = variant.answer(backend(), batch, condition.knob)
        ANSWERS.write(shard, ({**vars(response), "runtime": runtime.describe()} for response in responses))
        progress.advance(len(batch))

    keys = {
        "model": model,
        "condition": name,
        "variant": variant.name,
        "method": variant.method,
        "knob": condition.knob,
    }
    answered = zip((row for batch in batches for row in batch), ANSWERS.read_rows(*shards), strict=True)
    GENERATIONS.write(job.paths.generations(model, name), (keys | row | answer for row, answer in answered))


def _batches(job: Job) -> Iterator[_Rows]:
    """Batches follow from one benchmark alone: they are the same in every condition, whatever else the study has."""
    size = job.study.generation.batch_size
    for benchmark in sorted(benchmark.name for benchmark in job.study.benchmarks):
        rows = ROWS.read_rows(job.paths.rows(benchmark))
        rows.sort(key=lambda row: len(row["prompt"]) + len(row["prefill"]))
        yield from (rows[start : start + size] for start in range(0, len(rows), size))


def _request(job: Job, row: dict[str, Any]) -> Request:
    samples = job.study.generation.temperature > 0
    seed = int(digest(job.study.seed, row["prompt_id"], row["sample"])[:15], 16) if samples else 0
    return Request(row["prompt"], row["prefill"], seed)


def _checked_kernel(job: Job) -> str:
    if (checked := source_digest()) != read_json(job.paths.kernel())["source_digest"]:
        raise UserError("the kernel was edited after build_kernel checked it; run snakemake again")
    return checked
