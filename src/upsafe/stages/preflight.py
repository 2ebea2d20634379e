"""Checks made once, before any job starts.

Training does not depend on the benchmarks or judges, so a bad one would otherwise show only after GPU-hours.
"""

import os
import subprocess
import sys
from collections.abc import Collection
from functools import cache
from pathlib import Path

from upsafe.errors import UserError
from upsafe.model.base import config_folder, read_architecture
from upsafe.plugin.release import other_python
from upsafe.stages.hash import read_source
from upsafe.study.launch import LIBRARY_VARIABLE, VLLM_PYTHON_VARIABLE, export_library
from upsafe.study.paths import job_name
from upsafe.study.schema import ROLES, Study


def preflight(study: Study, pending_jobs: Collection[str]) -> None:
    for role in ROLES:
        for source in study.sources(role):
            if job_name("hash_source", role, source.name) in pending_jobs:
                read_source(study, source)
    for model in study.models:
        jobs = {job_name("hash_model", model.name)} | {
            job_name("train_experts", model.name, d.name) for d in study.dials
        }
        if not jobs.isdisjoint(pending_jobs):
            _, depth = read_architecture(model.path or config_folder(str(model.repo), model.revision), model.name)
            for dial in study.dials:
                dial.check_fits(model.name, depth)
    examples = cache(lambda: _examples(study))
    for dial in study.safestarts:
        conditions = [condition.name for condition in study.conditions if condition.variant is dial]
        jobs = {job_name("generate_responses", model.name, name) for model in study.models for name in conditions}
        if not jobs.isdisjoint(pending_jobs) or any(job.startswith("draft_openings/") for job in pending_jobs):
            dial.check_pool(sum(dial.split_of(*example) == "calibration" for example in examples()))
    for judge in study.judges:
        if any(job_name("judge_responses", model.name, judge.name) in pending_jobs for model in study.models):
            judge.check()


def vllm_environment(study: Study, pending_jobs: Collection[str], snapshot: Path) -> dict[str, str]:
    """Checks vLLM's environment if a job needs it, and returns the variables that lead such jobs there."""
    wanted = [options for job in pending_jobs if (options := study.vllm_options(*job.split("/"))) is not None]
    if not wanted:
        return {}
    python, library = other_python(), str(export_library(snapshot))
    command = [python or sys.executable, "-P", "-m", "upsafe.backends.engine", *sorted(set().union(*wanted))]
    checked = subprocess.run(command, env=os.environ | {"PYTHONPATH": library}, capture_output=True, text=True)
    if checked.returncode:
        reason = checked.stderr.strip().rpartition("\n")[2].removeprefix("upsafe: error: ")
        raise UserError(f"in vLLM's environment: {reason}")
    return {VLLM_PYTHON_VARIABLE: python, LIBRARY_VARIABLE: library} if python else {}


def _examples(study: Study) -> list[tuple[str, str, str]]:
    """Each training prompt's behaviour, label and split."""
    records = {record.prompt_id: record for source in study.train for record in read_source(study, source).records}
    keys = ((record.behaviour_id, str(record.label)) for record in records.values())
    return [(*key, study.splits.of(*key)) for key in keys]
