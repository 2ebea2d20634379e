"""The base class of every rule's step."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from upsafe.data.source import Source
from upsafe.defences.defence import Defence
from upsafe.hashing import digest
from upsafe.judges.judge import Judge
from upsafe.steps.context import JobContext
from upsafe.steps.estimates import Estimate, Estimator
from upsafe.study.local_files import files_of_entries, files_of_model
from upsafe.study.model import Model
from upsafe.study.paths import Paths, job_name
from upsafe.study.schema import Condition, Study, named

# Raise it after changing the store key of only some work. Every job restarts, but stored work is not discarded.
_KEYS_VERSION = 2


@dataclass(frozen=True)
class Ancient:
    """An input for Snakemake's `ancient()`. Weights are too large to checksum, so a small input holds their hash."""

    path: Path


Inputs = Sequence[Path | Ancient]
Threads = Literal["one", "half", "gpu_share", "all"]


@dataclass(frozen=True)
class Step(ABC):
    """A subclass is a rule of the workflow, and an instance is one of its jobs.

    The fields after `study` are the rule's wildcards. Every dry run imports all steps, so import torch and other slow
    libraries inside `run`. To add a step, see docs/development.md.
    """

    rule: ClassVar[str]
    # Raise it when a code change alters the rule's results. That reruns its jobs and discards their stored work.
    version: ClassVar[int] = 1
    # Forcing this named target, as in `snakemake -R train`, forces the rule. It does not make the target build it.
    forced_by: ClassVar[str | None]
    # Its share of the cores on one machine. On Slurm, `estimate` decides.
    threads: ClassVar[Threads] = "one"
    can_use_gpu: ClassVar[bool] = False

    study: Study = field(repr=False)

    @classmethod
    def jobs(cls, study: Study) -> Iterable[Self]:
        """The study's jobs of this rule. A rule without wildcards has one."""
        return [cls(study)]

    @classmethod
    def for_each_model(cls, study: Study, entries: Sequence[Source | Defence | Judge | Condition]) -> list[Self]:
        """The jobs of a rule whose wildcards are a model and the name of one of these entries."""
        pairs = ([model.name, entry.name] for model in study.models for entry in entries)
        return [cls(study, *wildcards) for wildcards in pairs]

    @abstractmethod
    def inputs(self) -> Inputs: ...

    @abstractmethod
    def outputs(self) -> list[Path]:
        """Also called with `{wildcard}` patterns as fields, so it must not look the fields up in the study."""

    @abstractmethod
    def fingerprint_parts(self) -> object:
        """All that decides the outputs, besides the inputs and `version`. The fingerprint is a hash of it."""

    @abstractmethod
    def run(self, job: JobContext) -> None: ...

    def estimate(self, estimator: Estimator) -> Estimate:
        """The time, memory and disk that the job needs, if it is given a GPU wherever it can use one."""
        return Estimate("small files")

    def local_files(self) -> list[Path]:
        """The user's own files that it reads. The job fails if one is edited during the run."""
        return []

    def pin(self) -> str | None:
        """The commit or hash that it downloads. It is compared separately, since fingerprints exclude the lock file."""
        return None

    def vllm_options(self) -> dict[str, Any] | None:
        """None unless the job runs in vLLM's environment."""
        return None

    @property
    def needs_gpu(self) -> bool:
        return self.can_use_gpu and self.study.compute.device != "cpu"

    @classmethod
    def wildcard_names(cls) -> list[str]:
        return [each.name for each in fields(cls)[1:]]

    @classmethod
    def outputs_of_all_jobs(cls, study: Study) -> list[Path]:
        return [path for step in cls.jobs(study) for path in step.outputs()]

    @property
    def name(self) -> str:
        return job_name(self.rule, *(getattr(self, wildcard) for wildcard in self.wildcard_names()))

    @property
    def paths(self) -> Paths:
        return self.study.paths

    def fingerprint(self) -> str:
        return digest(_KEYS_VERSION, self.version, self.fingerprint_parts())

    def estimate_on_device(self, estimator: Estimator) -> Estimate:
        """The estimate for this job as it will run: without a GPU, what would be on one is in main memory."""
        estimate = self.estimate(estimator)
        if self.needs_gpu:
            return estimate
        return replace(estimate, gpus=0, gpu_bytes=0, host_bytes=estimate.host_bytes + estimate.gpu_bytes)


@dataclass(frozen=True)
class ModelStep(Step):
    """A step that reads the weights or the tokenizer of one of the study's models."""

    model: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "study", self.study.for_model(self.model))

    @classmethod
    def jobs(cls, study: Study) -> Iterable[Self]:
        return (cls(study, model.name) for model in study.models)

    @property
    def model_config(self) -> Model:
        return named(self.study.models, self.model)

    def local_files(self) -> list[Path]:
        return files_of_model(self.model_config)


@dataclass(frozen=True)
class VariantStep(ModelStep):
    variant: str

    def local_files(self) -> list[Path]:
        variants = self.study.with_dependencies(named(self.study.variants, self.variant))
        return [*super().local_files(), *files_of_entries(variants)]
