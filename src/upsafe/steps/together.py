"""The step that answers several conditions of one variant with one start of its model."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from upsafe.steps.context import JobContext
from upsafe.steps.estimates import Estimate, Estimator
from upsafe.steps.generate import GenerateResponses
from upsafe.steps.step import Inputs, ModelStep
from upsafe.study import groups
from upsafe.study.schema import Study, named
from upsafe.tables import GENERATIONS


@dataclass(frozen=True)
class GenerateTogether(ModelStep):
    """It does the generating of those conditions' `GenerateResponses`, and stores it under their keys."""

    rule = "generate_together"
    version = GenerateResponses.version
    forced_by = GenerateResponses.forced_by
    threads = GenerateResponses.threads
    can_use_gpu = GenerateResponses.can_use_gpu

    # The first of them.
    condition: str

    @classmethod
    def jobs(cls, study: Study) -> Iterable[Self]:
        firsts = [each for each in study.conditions if groups.generated_together(study, each)[:1] == [each]]
        return cls.for_each_model(study, firsts)

    @property
    def members(self) -> list[GenerateResponses]:
        conditions = groups.generated_together(self.study, named(self.study.conditions, self.condition))
        return [GenerateResponses(self.study, self.model, each.name) for each in conditions]

    def inputs(self) -> Inputs:
        return list(dict.fromkeys(file for each in self.members for file in each.inputs_of_generating()))

    def outputs(self) -> list[Path]:
        return [self.paths.generated_together(self.model, self.condition)]

    def fingerprint_parts(self) -> object:
        return [[each.condition, each.fingerprint_parts()] for each in self.members]

    def local_files(self) -> list[Path]:
        return list(dict.fromkeys(file for each in self.members for file in each.local_files()))

    def pin(self) -> str | None:
        return " ".join(dict.fromkeys(filter(None, (each.pin() for each in self.members)))) or None

    def vllm_options(self) -> dict[str, object] | None:
        return self.study.vllm_options

    def estimate(self, estimator: Estimator) -> Estimate:
        alone = [each.estimate_of_generating(estimator) for each in self.members]
        seconds = sum(each.seconds - each.start_seconds for each in alone) + alone[0].start_seconds
        largest = max(alone, key=lambda each: each.host_bytes)
        disk, attacks = sum(each.disk_bytes for each in alone), sum(each.attack_seconds for each in alone)
        return replace(largest, seconds=seconds, disk_bytes=disk, attack_seconds=attacks)

    def run(self, job: JobContext) -> None:
        from upsafe.steps.answers import LoadedModels

        loaded = LoadedModels()
        jobs = ((each, replace(job, rule=each.rule, label=each.name.replace("/", " "))) for each in self.members)
        GENERATIONS.write(self.outputs()[0], [row for each, own in jobs for row in each.generated_rows(own, loaded)])
