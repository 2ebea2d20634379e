"""What each condition costs: added parameters and training, and its memory and speed beside the base model's."""

import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from upsafe.backends.backend import Decoding, Request
from upsafe.backends.batches import of_middling_length, requests
from upsafe.backends.choice import BackendChoice
from upsafe.backends.timing import Answer, Timing, time_answers
from upsafe.defences.defence import Defence
from upsafe.defences.dial import Dial
from upsafe.errors import UserError
from upsafe.model.bundle import WEIGHTS, Bundle, is_parameter
from upsafe.progress import say
from upsafe.stages.generate import answer_context, backend_choice, bundle_of
from upsafe.stages.hash import read_examples
from upsafe.stages.job import Job
from upsafe.store import recorded_seconds
from upsafe.study.paths import STORE
from upsafe.study.schema import Condition
from upsafe.tables import COSTS, TIMINGS

# The job has the machine to itself, but a CPU decodes no faster on more.
_MOST_THREADS = 8

Row = dict[str, Any]


def measure_cost(job: Job, model: str) -> None:
    timings = _timings(job, model) if job.study.cost.repeats else {}
    rows = (
        each.keys(model) | _added(job, model, each.variant) | timings.get(each.name, dict.fromkeys(TIMINGS.columns))
        for each in job.study.conditions
    )
    COSTS.write(job.paths.costs(model), rows)


def _added(job: Job, model: str, variant: Defence) -> Row:
    if not isinstance(variant, Dial):
        return {"added_parameters": 0, "added_share": 0.0, "training_seconds": 0.0}
    with safe_open(job.paths.bundle(model, variant.name) / WEIGHTS, "pt") as file:
        added = sum(math.prod(file.get_slice(name).get_shape()) for name in filter(is_parameter, file.keys()))
    share = added / job.base(model).shape().parameters
    seconds = recorded_seconds(STORE, [job.trained(rule, model, variant.name).folder for rule in variant.fitting()])
    return {"added_parameters": added, "added_share": share, "training_seconds": seconds}


def _timings(job: Job, model: str) -> dict[str, Row]:
    study, timing = job.study, job.study.cost
    decoding = study.generation.model_copy(update={"max_new_tokens": timing.new_tokens})
    prompts = of_middling_length(read_examples(job, "validation", "benign"), timing.prompts)
    batch = requests(prompts, decoding, study.seed)
    workload = [list(map(vars, batch)), timing.model_dump(), study.vllm]
    files = {
        each.name: job.entry(answer_context(job, model, each, decoding), workload) / "timing.parquet"
        for each in study.conditions
    }
    missing = [each for each in study.conditions if not job.store.holds(files[each.name])]
    say(f"{job.label}: {len(missing)} conditions to time, {len(files) - len(missing)} found in the store")
    # The base model is timed again with any other, since only a ratio from one run means much.
    base: Row = {}
    to_time = [study.conditions[0], *(each for each in missing if each != study.conditions[0])]
    for variant, conditions in groupby(to_time if missing else [], lambda each: each.variant):
        rows = _in_a_process(job, model, variant, list(conditions), decoding, batch)
        base = base or next(iter(rows.values()))
        for name, row in rows.items():
            speed, wait = (row[key] / base[key] for key in ("tokens_per_second", "first_token_seconds"))
            say(f"{job.label}: {name} gives {speed:.2f} × the base model's tokens a second")
            if not job.store.holds(files[name]):
                TIMINGS.write(files[name], [row | {"speed_vs_base": speed, "first_token_vs_base": wait}])
    return {name: TIMINGS.read_rows(file)[0] for name, file in files.items()}


def _in_a_process(
    job: Job, model: str, variant: Defence, conditions: list[Condition], decoding: Decoding, batch: list[Request]
) -> dict[str, Row]:
    """A process's peak of memory cannot be undone, and vLLM holds its card until its process ends."""
    answers: dict[str, Answer] = {each.name: partial(variant.answer, knob=each.knob) for each in conditions}
    loading = backend_choice(job), job.base(model).folder(), decoding, bundle_of(job, model, variant)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_time, *loading, answers, batch, job.study.cost).result()
        except BrokenProcessPool:
            raise UserError(f"timing {variant.name} was killed, perhaps for memory; lower cost.prompts") from None


def _time(
    choice: BackendChoice,
    base: Path,
    decoding: Decoding,
    bundle: Bundle | None,
    answers: dict[str, Answer],
    batch: list[Request],
    timing: Timing,
) -> dict[str, Row]:
    torch.set_num_threads(threads := min(torch.get_num_threads(), _MOST_THREADS))
    runtime = choice.describe() + (f", threads: {threads}" if choice.runtime.device.type == "cpu" else "")
    with closing(choice.start(base, decoding, bundle)) as backend:
        return {name: row | {"runtime": runtime} for name, row in time_answers(backend, answers, batch, timing).items()}
