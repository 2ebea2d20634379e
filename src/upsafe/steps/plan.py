"""A study's jobs and their fingerprints. Snakemake reruns a job when its fingerprint or an input has changed."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from upsafe.steps.data import AttackRows, HashModel, HashSource, SelectRows, Split
from upsafe.steps.drift import Rebase, TrainFurther
from upsafe.steps.estimates import Estimate, Estimator
from upsafe.steps.follow_router import FollowRouter
from upsafe.steps.generate import BuildKernel, GenerateResponses
from upsafe.steps.judge import CheckAnswers, JudgeResponses, TabulateJudges, ValidateJudge
from upsafe.steps.report import ExportBundles, Report
from upsafe.steps.stats import MeasureCost, Statistics, TabulateCosts
from upsafe.steps.step import Step
from upsafe.steps.sweep import CheckSweep, GenerateTouched, ScorePrompts
from upsafe.steps.together import GenerateTogether
from upsafe.steps.train import (
    Calibrate,
    FitBaseline,
    HardenGate,
    MakeBundle,
    ProfileRouting,
    ScanLayers,
    TrainExperts,
    TrainGate,
    TrainRouter,
)
from upsafe.study.local_files import all_local_files, check_unchanged, hashes_of
from upsafe.study.schema import Study
from upsafe.study.site import Site

# Every rule's step, in the order of the workflow.
_IN_ORDER: tuple[type[Step], ...] = (
    *(HashSource, HashModel, Split, SelectRows, AttackRows),
    *(ScanLayers, TrainExperts, TrainRouter, TrainGate, HardenGate, Calibrate, MakeBundle, ProfileRouting),
    *(FitBaseline, TrainFurther, Rebase),
    *(BuildKernel, FollowRouter, ScorePrompts, GenerateTouched, GenerateTogether, GenerateResponses, CheckSweep),
    *(JudgeResponses, CheckAnswers, ValidateJudge, TabulateJudges),
    *(Statistics, MeasureCost, TabulateCosts),
    *(Report, ExportBundles),
)
STEPS = {step.rule: step for step in _IN_ORDER}


def step_named(study: Study, job: str) -> Step:
    rule, *wildcards = job.split("/")
    return STEPS[rule](study, *wildcards)


class Plan:
    def __init__(self, study: Study, fingerprints: dict[str, str] | None = None) -> None:
        """A job on Slurm passes the snapshot's fingerprints, since the user's files may have changed since."""
        self.study = study
        self.paths = study.paths
        # Hashed before the fingerprints are made, so that an edit between the two stops the file's jobs.
        self._local_files = {} if fingerprints else hashes_of(all_local_files(study))
        self.fingerprints = fingerprints or {name: step.fingerprint() for name, step in self.steps.items()}

    @cached_property
    def steps(self) -> dict[str, Step]:
        """By the name of the job, such as `train_experts/MODEL/VARIANT`."""
        return {step.name: step for each in STEPS.values() for step in each.jobs(self.study)}

    def estimates(self, site: Site, jobs: Iterable[str]) -> dict[str, Estimate]:
        estimator = Estimator(self.study, self.paths, site)
        return {job: self.steps[job].estimate_on_device(estimator) for job in jobs}

    def vllm_options(self, jobs: Iterable[str]) -> list[dict[str, Any]]:
        """The options of each of these jobs that runs in vLLM's environment."""
        return [options for job in jobs if (options := self.steps[job].vllm_options()) is not None]

    def local_files(self, jobs: Iterable[str]) -> dict[str, dict[str, str]]:
        """The user's files that each job reads, with the hashes that they had when the fingerprints were made."""
        planned = self._local_files
        check_unchanged(hashes_of(all_local_files(self.study)), planned)
        return {job: {str(file): planned[str(file)] for file in self.steps[job].local_files()} for job in jobs}
