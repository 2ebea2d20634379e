"""The workflow's side of `DialJob`: a dial's data, its work in the store and its outputs."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from upsafe.backends.backend import Decoding, Request, requests, with_little_padding
from upsafe.data.records import describe_counts
from upsafe.defences.trainable import Records
from upsafe.dials.dial import Dial
from upsafe.dials.job import Cache, Fitted, TrainingData
from upsafe.errors import UserError
from upsafe.files import PARTIAL_SUFFIX, copy, link_or_copy, read_json, write_json
from upsafe.hashing import file_sha256
from upsafe.model.base import BaseIdentity
from upsafe.model.bundle import save_weights
from upsafe.model.chat import Chat
from upsafe.model.routing import Weights
from upsafe.model.runtime import Runtime
from upsafe.progress import say
from upsafe.steps.context import JobContext
from upsafe.steps.examples import (
    examples_of,
    limit_key,
    mark_user_written_refusals,
    read_examples,
    reasoning_tokens,
    training_data,
    with_responses,
)
from upsafe.steps.stored import checked_weights, run_in_shards, store_trained, train_once
from upsafe.study.keys import dial_key
from upsafe.study.local_files import FileWatch
from upsafe.study.paths import Trained
from upsafe.study.schema import named
from upsafe.tables import RESPLITS, SCAN, Table
from upsafe.training.distributed import ProcessGroup, run_distributed
from upsafe.training.examples import Example, encode
from upsafe.training.loop import Checkpoint, Objective
from upsafe.training.passes import Passes
from upsafe.training.run import TrainingRun


@dataclass(frozen=True)
class WorkflowDialJob:
    """See `DialJob` for what each method promises."""

    job: JobContext
    model: str
    dial: Dial
    base: BaseIdentity

    @property
    def label(self) -> str:
        return self.job.label

    @cached_property
    def runtime(self) -> Runtime:
        return self.job.runtime()

    @property
    def decoding(self) -> Decoding:
        return self.job.study.generation

    def layers(self) -> list[int]:
        study = self.job.study
        if pinned := named(study.models, self.model).pinned_layers(self.dial):
            return pinned
        scan = SCAN.read(self.job.paths.scan(study.model_to_scan(self.model)))
        return self.dial.unpinned_layers(scan.ss_score.tolist())

    def records(self, split: str) -> Records:
        return examples_of(self.job, self.model, self.dial, split)

    def validation_records(self, label: str) -> Records:
        return read_examples(self.job, "validation", label)

    def validation_examples(self, purpose: str) -> Sequence[Example]:
        limit, targets = reasoning_tokens(self.job, self.model), self.dial.targets
        records = with_responses(self.job, self.model, read_examples(self.job, "validation"), targets)
        if not (examples := encode(records, Chat(self.base.folder()), targets, limit)):
            raise UserError(
                f"{limit_key(self.model, self.dial.name, limit)} leaves no validation example for {purpose}"
            )
        return examples

    def training_data(self, records: Records) -> TrainingData:
        return training_data(self.job, self.model, self.dial.name, self.dial.targets, records)

    def mark_user_written_refusals(self, records: Records) -> Records:
        return mark_user_written_refusals(self.job, self.dial.name, records, self.dial.targets)

    def train(self, objective: Callable[[Passes], Objective], data: TrainingData, settings: object) -> None:
        job, dial, stage = self.job, self.dial, self.dial.gradient_stages()[self.job.rule]
        if stage.trains_experts:
            layers, start_from = self.layers(), None
        else:
            experts = self.summary("train_experts")
            layers, start_from = experts["layers"], self.weights("train_experts")
            settings = [settings, experts["weights_sha256"]]
        chat_key = job.chat_format(self.model).key(data.material)
        stored = self._stored(layers, data.material, settings, self.runtime.key, *chat_key)

        def train() -> None:
            examples, left_out = data.examples(Chat(self.base.folder()))
            reasons = describe_counts(left_out).replace("_", " ")
            say(f"{self.label}: layers {layers}, {len(examples)} examples; left out: {reasons}")
            run = TrainingRun(
                label=self.label,
                base=self.base.folder(),
                layers=layers,
                n_experts=dial.n_experts,
                top_k=dial.top_k,
                rank=dial.low_rank,
                seed=dial.seed,
                stage=stage,
                objective=objective,
                examples=examples,
                checkpoint=Checkpoint(stored.checkpoint, job.checkpoint_seconds),
                scratch=stored.folder / f".lower{PARTIAL_SUFFIX}",
                start_from=start_from,
            )
            summary = {"layers": layers, "examples": len(examples), **left_out}
            run_distributed(partial(_train_and_store, run, stored, summary, job.watch), self.runtime, job.processes)

        train_once(job, stored, train)
        link_or_copy(stored.weights, self._output.weights)
        copy(stored.losses, self._output.losses)
        copy(stored.summary, self._output.summary)

    def cache(self, *depends_on: object, rule: str | None = None) -> Cache:
        job, model = self.job, (self.base.digest, self.runtime.key)
        folder = job.store.passing_entry(rule or job.rule, job.version, *model, *depends_on)
        return Cache(folder, job.store.holds)

    def store_fitted(
        self,
        layer: int,
        records: Records,
        settings: Sequence[object],
        compute: Callable[[], Fitted | tuple[Weights, Mapping[str, Any]]],
    ) -> None:
        chat_key = self.job.chat_format(self.model).key_of_prompts(records)
        stored = self._stored(layer, records, *settings, self.runtime.key, *chat_key)

        def train() -> None:
            started, fitted = time.monotonic(), Fitted(*compute())
            summary = {**fitted.summary, "runtime": self.runtime.describe()}
            store_trained(stored, fitted.weights, summary, fitted.seconds or time.monotonic() - started)

        train_once(self.job, stored, train)
        copy(stored.weights, self._output.weights)
        copy(stored.summary, self._output.summary)

    def in_batches(
        self,
        records: Records,
        decoding: Decoding,
        settings: Sequence[object],
        table: Table,
        compute: Callable[[list[Request]], Iterable[Mapping[str, Any]]],
    ) -> Records:
        context = [self.base.digest, *settings, decoding.model_dump(exclude={"batch_size"}), self.runtime.key]
        context += dial_key(self.dial, "calibrate")
        seed = self.job.study.seed
        batches = [requests(batch, decoding, seed) for batch in with_little_padding(records, decoding.batch_size)]
        return run_in_shards(self.job, context, self.job.chat_format(self.model), batches, table, compute)

    def save_calibration(
        self, weights: Weights, summary: Mapping[str, Any], resplits: Iterable[Mapping[str, Any]]
    ) -> None:
        save_weights(self._output.weights, weights)
        RESPLITS.write(self.job.paths.resplits(self.model, self.dial.name), resplits)
        write_json(self._output.summary, {**summary, "weights_sha256": file_sha256(self._output.weights)})

    def summary(self, rule: str) -> dict[str, Any]:
        return dict(read_json(self.job.trained(rule, self.model, self.dial.name).summary))

    def weights(self, rule: str) -> Path:
        return checked_weights(self.job.trained(rule, self.model, self.dial.name))

    @property
    def _output(self) -> Trained:
        return self.job.paths.trained(self.job.rule, self.model, self.dial.name)

    def _stored(self, *depends_on: object) -> Trained:
        return Trained(self.job.store_folder(self.base.digest, *depends_on, *dial_key(self.dial, self.job.rule)))


def _train_and_store(
    run: TrainingRun, stored: Trained, summary: dict[str, Any], watch: FileWatch, group: ProcessGroup
) -> None:
    watch.start()  # This may be a new process, in which the watch has not started.
    weights, curve = run.train(group)
    if group.is_main:
        summary = summary | {"steps": len(curve), "runtime": group.runtime.describe()}
        store_trained(stored, weights, summary, run.checkpoint.seconds_spent(group), curve)
