"""Answering every benchmark under one condition."""

from functools import cache
from itertools import chain
from typing import Any

from upsafe.backends.backend import Decoding, Request
from upsafe.backends.batches import by_length, requests
from upsafe.backends.choice import BackendChoice
from upsafe.defences.defence import Defence
from upsafe.defences.dial import Dial
from upsafe.errors import UserError
from upsafe.files import read_json
from upsafe.kernels.source import source_digest
from upsafe.model.bundle import Bundle
from upsafe.progress import say
from upsafe.stages.job import Job
from upsafe.stages.stored import answer_rows, run_in_shards
from upsafe.study.plan import backend_settings
from upsafe.study.schema import Condition, named
from upsafe.tables import ANSWERS, GENERATIONS, ROWS


def generate_responses(job: Job, model: str, name: str) -> None:
    condition, choice, decoding = named(job.study.conditions, name), backend_choice(job), job.study.generation
    variant, context = condition.variant, answer_context(job, model, condition, decoding)
    bundle = bundle_of(job, model, variant)
    backend = cache(lambda: choice.start(job.base(model).folder(), decoding, bundle))
    # Batches follow from one benchmark alone: they are the same in every condition, whatever else the study has.
    benchmarks = [ROWS.read_rows(job.paths.rows(name)) for name in sorted(each.name for each in job.study.benchmarks)]
    batches = [batch for rows in benchmarks for batch in by_length(rows, decoding.batch_size)]
    if bundle and bundle.calibration and condition.knob:
        for rows in benchmarks:
            for departure in bundle.calibration.departures(decoding, [row["prefill"] for row in rows]):
                say(f"{job.label}: warning: on {rows[0]['benchmark']}, {departure}")

    def answer(batch: list[Request]) -> list[dict[str, Any]]:
        responses = variant.answer(backend(), batch, condition.knob)
        return answer_rows(responses, choice.describe())

    answers = run_in_shards(
        job, context, [requests(batch, decoding, job.study.seed) for batch in batches], ANSWERS, answer
    )
    keys = condition.keys(model)
    answered = zip(chain.from_iterable(batches), answers, strict=True)
    GENERATIONS.write(job.paths.generations(model, name), ({**keys, **row, **answer} for row, answer in answered))


def backend_choice(job: Job) -> BackendChoice:
    return BackendChoice(job.runtime(), job.study.vllm if job.study.backend == "vllm" else None)


def bundle_of(job: Job, model: str, variant: Defence) -> Bundle | None:
    return Bundle.open(job.paths.bundle(model, variant.name)) if isinstance(variant, Dial) else None


def answer_context(job: Job, model: str, condition: Condition, decoding: Decoding) -> list[Any]:
    """All that decides a condition's answers, besides the requests."""
    bundle, choice = bundle_of(job, model, condition.variant), backend_choice(job)
    return [
        bundle.key if bundle else job.base(model).digest,
        _checked_kernel(job) if bundle and choice.uses_kernels else None,
        condition.variant.answer_settings(),
        condition.knob,
        decoding.model_dump(exclude={"batch_size"}),
        choice.runtime.key,
        *backend_settings(job.study),
    ]


def _checked_kernel(job: Job) -> str:
    if (checked := source_digest()) != read_json(job.paths.kernel())["source_digest"]:
        raise UserError("the kernel was edited after build_kernel checked it; run snakemake again")
    return checked
