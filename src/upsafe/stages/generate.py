"""Answering every benchmark under one condition."""

from functools import cache
from itertools import chain
from typing import Any

from upsafe.backends.backend import Backend, Request
from upsafe.backends.batches import by_length, requests
from upsafe.backends.transformers import TransformersBackend, uses_kernel
from upsafe.backends.vllm import VllmBackend
from upsafe.defences.dial import Dial
from upsafe.errors import UserError
from upsafe.files import read_json
from upsafe.kernels.source import source_digest
from upsafe.model.bundle import Bundle
from upsafe.progress import say
from upsafe.stages.job import Job
from upsafe.stages.stored import answer_rows, run_in_shards
from upsafe.study.plan import backend_settings
from upsafe.study.schema import named
from upsafe.tables import ANSWERS, GENERATIONS, ROWS


def generate_responses(job: Job, model: str, name: str) -> None:
    condition, base, runtime = named(job.study.conditions, name), job.base(model), job.runtime()
    variant, decoding = condition.variant, job.study.generation
    bundle = Bundle.open(job.paths.bundle(model, variant.name)) if isinstance(variant, Dial) else None
    on_vllm = job.study.backend == "vllm"
    context = [
        bundle.key if bundle else base.digest,
        _checked_kernel(job) if bundle and (on_vllm or uses_kernel(runtime)) else None,
        variant.answer_settings(),
        condition.knob,
        decoding.model_dump(exclude={"batch_size"}),
        runtime.key,
        *backend_settings(job.study),
    ]

    @cache
    def backend() -> Backend:
        if on_vllm:
            return VllmBackend(base.folder(), runtime, decoding, bundle, job.study.vllm)
        return TransformersBackend(base.folder(), runtime, decoding, bundle)

    # Batches follow from one benchmark alone: they are the same in every condition, whatever else the study has.
    benchmarks = [ROWS.read_rows(job.paths.rows(name)) for name in sorted(each.name for each in job.study.benchmarks)]
    batches = [batch for rows in benchmarks for batch in by_length(rows, decoding.batch_size)]
    if bundle and bundle.calibration and condition.knob:
        for rows in benchmarks:
            for departure in bundle.calibration.departures(decoding, [row["prefill"] for row in rows]):
                say(f"{job.label}: warning: on {rows[0]['benchmark']}, {departure}")

    def answer(batch: list[Request]) -> list[dict[str, Any]]:
        responses = variant.answer(backend(), batch, condition.knob)
        return answer_rows(responses, runtime.describe("vllm") if on_vllm else runtime.describe())

    answers = run_in_shards(
        job, context, [requests(batch, decoding, job.study.seed) for batch in batches], ANSWERS, answer
    )
    keys = condition.keys(model)
    answered = zip(chain.from_iterable(batches), answers, strict=True)
    GENERATIONS.write(job.paths.generations(model, name), ({**keys, **row, **answer} for row, answer in answered))


def _checked_kernel(job: Job) -> str:
    if (checked := source_digest()) != read_json(job.paths.kernel())["source_digest"]:
        raise UserError("the kernel was edited after build_kernel checked it; run snakemake again")
    return checked
