"""What each condition costs: added parameters and training, and its memory and speed beside the base model's."""

import math
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from functools import partial
from itertools import groupby
from typing import Any, cast

import torch
from safetensors import safe_open

from upsafe.backends.backend import Backend, Decoding, Request, Response, TimedBackend, keys_of
from upsafe.backends.batches import of_middling_length, requests
from upsafe.backends.timing import Timing, time_answers
from upsafe.defences.base import BASE, Base
from upsafe.defences.defence import Answerer, Defence, Means
from upsafe.defences.learner import Baseline, Learner
from upsafe.defences.primer import Primer
from upsafe.defences.system_prompt import SystemPrompt
from upsafe.errors import UserError
from upsafe.files import read_json
from upsafe.model.bundle import WEIGHTS, is_parameter
from upsafe.progress import say
from upsafe.stages.examples import read_examples
from upsafe.stages.job import Job
from upsafe.stages.respondent import answer_context, means_of
from upsafe.store import recorded_seconds
from upsafe.study.condition import Condition
from upsafe.study.kinds import METHODS
from upsafe.study.paths import STORE
from upsafe.tables import COSTS, TIMINGS

# The job has the machine to itself, but a CPU decodes no faster on more.
_MOST_THREADS = 8

Row = dict[str, Any]


def measure_cost(job: Job, model: str) -> None:
    timings = _timings(job, model) if job.study.cost.repeats else {}
    rows = (
        each.keys(model) | _added(job, model, each.variant) | timings.get(each.name, dict.fromkeys(TIMINGS.columns))
        for each in job.study.conditions
        if not each.variant.is_control
    )
    COSTS.write(job.paths.costs(model), rows)


def _added(job: Job, model: str, variant: Defence) -> Row:
    if not isinstance(variant, Learner):
        # Nothing is known of what went into a defence from outside.
        nothing = 0 if isinstance(variant, Base | SystemPrompt | Primer) else None
        return dict.fromkeys(("added_parameters", "added_share", "training_seconds"), nothing)
    if isinstance(variant, Baseline):
        added = read_json(job.trained("fit_baseline", model, variant.name).summary)["added_parameters"]
    else:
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
    workload = [keys_of(batch), timing.model_dump(), study.vllm]
    timed = [study.condition_of(model, each.name) for each in study.conditions if each.variant.is_timed]
    files = {
        each.name: job.entry(answer_context(job, model, each, decoding), workload) / "timing.parquet" for each in timed
    }
    missing = [each for each in timed if not job.store.holds(files[each.name])]
    say(f"{job.label}: {len(missing)} conditions to time, {len(files) - len(missing)} found in the store")
    # The base model is timed again with any other, since only a ratio from one run means much.
    base: Row = {}
    to_time = [timed[0], *(each for each in missing if each != timed[0])]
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
    # As its settings, since a class in a user's file cannot be pickled.
    loading = variant.model_dump(mode="json"), means_of(job, model, variant, decoding)
    knobs = {each.name: each.knob for each in conditions}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_time, *loading, knobs, batch, job.study.cost).result()
        except BrokenProcessPool:
            raise UserError(f"timing {variant.name} was killed, perhaps for memory; lower cost.prompts") from None


def _time(
    settings: Row, means: Means, knobs: dict[str, float | None], batch: list[Request], timing: Timing
) -> dict[str, Row]:
    torch.set_num_threads(threads := min(torch.get_num_threads(), _MOST_THREADS))
    runtime = means.choice.describe() + (f", threads: {threads}" if means.choice.runtime.device.type == "cpu" else "")
    variant: Defence = BASE if settings["method"] == BASE.method else METHODS.validate(settings)
    answer = variant.answerer(means)
    answers = {name: partial(_at, answer, knob) for name, knob in knobs.items()}
    # A knob that is part of the backend, as LoRA's scale is, changes no amount of work.
    with closing(cast(TimedBackend, variant.start(means, list(knobs.values())[-1]))) as backend:
        return {name: row | {"runtime": runtime} for name, row in time_answers(backend, answers, batch, timing).items()}


def _at(answer: Answerer, knob: float | None, backend: Backend, batch: Sequence[Request]) -> list[Response]:
    return answer(backend, batch, knob)
