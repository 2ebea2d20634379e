"""Fitting a baseline that learns from the training sources."""

from collections.abc import Sequence
from typing import cast

from upsafe.defences.trainable import Baseline, FitContext, Records
from upsafe.files import copy, link_or_copy
from upsafe.model.chat import Chat
from upsafe.progress import say
from upsafe.steps.drafts import encoded, reasoning_tokens
from upsafe.steps.examples import examples_of, read_examples, with_own_answers_marked
from upsafe.steps.job import Job
from upsafe.steps.stored import store_trained, train_once
from upsafe.study.keys import fit_settings
from upsafe.study.paths import Trained
from upsafe.study.schema import named
from upsafe.training.distributed import ProcessGroup
from upsafe.training.examples import Example
from upsafe.training.loop import Checkpoint
from upsafe.training.settings import Targets


def fit_baseline(job: Job, model: str, variant: str) -> None:
    baseline, base, runtime = named(job.study.baselines, variant), job.base(model), job.runtime()
    records = examples_of(job, baseline, "train"), read_examples(job, "validation")
    # One that learns from answers has `targets`.
    if targets := getattr(baseline, "targets", None):
        records = with_own_answers_marked(job, variant, records[0], targets), records[1]
    depends_on = base.digest, records, fit_settings(baseline), reasoning_tokens(job, model), runtime.key
    stored = Trained(job.entry(*depends_on, *job.chat_format(model).key(records)))
    train_once(job, stored, lambda: _fit(job, model, baseline, stored, *records))
    output = job.paths.trained(job.rule, model, variant)
    link_or_copy(stored.weights, output.weights)
    copy(stored.summary, output.summary)


def _fit(job: Job, model: str, baseline: Baseline, stored: Trained, train: Records, validation: Records) -> None:
    def examples(records: Records, targets: Targets) -> Sequence[Example]:
        made, _ = encoded(job, model, baseline.name, targets, records).examples(Chat(job.base(model).folder()))
        return cast(Sequence[Example], made)

    runtime, checkpoint = job.runtime(), Checkpoint(stored.checkpoint, job.checkpoint_seconds)
    fit = baseline.fit(FitContext(job.label, job.base(model), runtime, train, validation, examples, checkpoint))
    summary = {"fitted": fit.summary, "added_parameters": fit.added_parameters, "runtime": runtime.describe()}
    store_trained(stored, fit.weights, summary, checkpoint.seconds_spent(ProcessGroup(runtime)))
    say(f"{job.label}: " + ", ".join(f"{key} {value:g}" for key, value in fit.summary.items()))
