"""The workflow's first step: check, fetch, take the snapshot, and tell the jobs where things are."""

import os
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from upsafe.defences.external import ModelAdapter, StoredModel
from upsafe.model.folder import model_folder
from upsafe.progress import say
from upsafe.run.doctor import environments, examine
from upsafe.run.vllm_jobs import vllm_environment
from upsafe.serving.vllm.installation import PYTHON_VARIABLE
from upsafe.slurm import queue
from upsafe.slurm.environments import write_job_python
from upsafe.study.lock import Lock, hub_models
from upsafe.study.model import Model
from upsafe.study.plan import Plan
from upsafe.study.schema import Study
from upsafe.study.site import Site
from upsafe.study.snapshot import LAUNCH_VARIABLE, export_library, save_snapshot


@dataclass(frozen=True)
class PendingRun:
    """What Snakemake is about to do."""

    # Each with its inputs and outputs.
    pending: Mapping[str, list[str]]
    forced: Collection[str]
    downloads_all: bool
    uses_conda: bool
    snakemake_version: str
    scripts: Path


def start(plan: Plan, lock: Lock, site: Site | None, run: PendingRun) -> None:
    jobs = list(plan.fingerprints) if run.downloads_all else run.pending
    if site and run.uses_conda:
        site = site.model_copy(update={"environments": "active"})
    examine(plan, lock, site, jobs, submits=bool(run.pending))
    if lock.save():
        say(f"upsafe: recorded in {lock.path} what the config leaves open; keep that file with it")
    study = lock.applied_to(plan.study)
    # On one machine a job fetches its own model, and the others need not wait for that.
    if site or run.downloads_all:
        download_models(study, jobs)
    python = build_environments(study, site, jobs) if site else None
    if not run.pending:
        return
    snapshot = save_snapshot(plan, study, site, run.forced, run.snakemake_version, run.pending)
    os.environ.update({LAUNCH_VARIABLE: str(snapshot), "UPSAFE_SCRIPTS": str(run.scripts)})
    os.environ.update(job_variables(snapshot, "python" if run.uses_conda else python, site))
    if not run.uses_conda:
        os.environ.update(vllm_environment(study, run.pending, snapshot))
    if site:
        # A living driver's lock would have stopped this run, so theirs was killed.
        queue.cancel(plan.paths, run.pending, "which an earlier driver left behind; they will resume")
        queue.wait_until_gone(plan.paths, run.pending)


def build_environments(study: Study, site: Site, jobs: Collection[str]) -> str | None:
    """The interpreter for jobs without vLLM. None if it is this one."""
    built = {name: environment.python() for name, environment in environments(study, site, jobs).items()}
    if "vllm" in built:
        os.environ[PYTHON_VARIABLE] = built["vllm"]
    return built.get("upsafe")


def job_variables(snapshot: Path, other_python: str | None, site: Site | None) -> dict[str, str]:
    python = other_python or sys.executable
    return {
        "UPSAFE_PYTHON": str(write_job_python(snapshot.with_suffix(".sh"), python, site)) if site else python,
        "UPSAFE_IMPORT_PATH": str(export_library(snapshot)) if other_python else os.environ.get("PYTHONPATH", ""),
    }


def download_models(study: Study, jobs: Collection[str]) -> None:
    named_in_jobs = {name.partition("@")[0] for job in jobs for name in job.split("/")[1:]}
    is_timed = any(job.startswith("measure_cost/") for job in jobs)
    for entry in hub_models(study):
        # Timing a model needs all of its variants.
        if (
            entry.name in named_in_jobs
            or isinstance(entry, ModelAdapter)
            or (isinstance(entry, StoredModel) and is_timed)
        ):
            say(f"upsafe: making sure that all of {entry.repo} is here")
            model_folder(str(entry.repo), entry.revision) if isinstance(entry, Model) else entry.download()
