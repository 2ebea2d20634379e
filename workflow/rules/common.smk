# Loads the study, and turns a step into a rule's directives.
#
# Each rule names a Step class in src/upsafe/steps/. That class holds the rule's inputs, outputs, fingerprint, resources
# and code.

import os
import re
from dataclasses import fields
from pathlib import Path

from snakemake.utils import update_config

from upsafe.errors import exit_on_user_error
from upsafe.progress import say
from upsafe.run.gpus import SLOTS_VARIABLE, gpu_slots
from upsafe.settings import NAME_PATTERN
from upsafe.slurm.requests import SlurmRequest
from upsafe.steps.estimates import Estimator
from upsafe.steps.plan import Plan
from upsafe.steps.step import Ancient
from upsafe.study.config import describe_training, load_study, on_site
from upsafe.study.documents import read_yaml
from upsafe.study.lock import Lock
from upsafe.study.paths import DEFAULT_CONFIG
from upsafe.study.schema import ROLES
from upsafe.study.site import active_site
from upsafe.study.snapshot import SNAPSHOT_VARIABLE, Snapshot

CATALOGUE = PROJECT / "resources" / "catalogue.yaml"

with exit_on_user_error():
    if IS_SLURM_JOB:
        # Each Slurm job parses the workflow again, perhaps days after the config was edited. So it reads the snapshot.
        snapshot = Snapshot.read(Path(os.environ[SNAPSHOT_VARIABLE]))
        site, study, lock = snapshot.site, snapshot.study, None
        plan = Plan(study, snapshot.fingerprints)
    else:
        # A study is not merged with the default one, which is read only if no other is given.
        config_files = CONFIG_FILES or [DEFAULT_CONFIG]
        # Snakemake's own `config` would turn 007 into 7, and accept a repeated key.
        given = {}
        for part in (*map(read_yaml, config_files), CONFIG_OVERRIDES):
            update_config(given, part)
        origin, site = ", ".join(map(os.path.relpath, config_files)), active_site()
        study = on_site(load_study(given, CATALOGUE, origin), site)
        plan, lock = Plan(study), Lock.beside(Path(os.path.relpath(config_files[0])), study)
        if IS_MAIN_PROCESS:
            say(f"upsafe: {describe_training(study.train, CATALOGUE)}")

if site:
    estimator = Estimator(study, plan.paths, site)
else:
    # On one machine, each GPU slot runs one job at a time.
    slots = [] if study.compute.device == "cpu" else gpu_slots(study.most_gpus_per_job)
    os.environ[SLOTS_VARIABLE] = " ".join(slots)
    limit_resource_by_default("gpu_jobs", max(1, len(slots)))


def one_of(entries):
    """A regex for any of these names. With none, it never matches."""
    return "|".join(re.escape(entry.name) for entry in entries) or "(?!)"


wildcard_constraints:
    role="|".join(ROLES),
    source=NAME_PATTERN,
    benchmark=one_of(study.benchmarks),
    attack=one_of(study.attacks),
    model=one_of(study.models),
    variant=one_of(study.dials),  # Rules for other variants override this.
    method=NAME_PATTERN,
    condition=one_of(study.conditions),
    judge=one_of(study.judges),


resource_scopes:
    gpu_jobs="local",


def job_of(step_class, wildcards):
    return step_class(study, *(wildcards[name] for name in step_class.wildcard_names()))


def step_with_placeholders(step_class):
    """An instance whose fields are `{wildcard}` strings."""
    return step_class(study, *(f"{{{name}}}" for name in step_class.wildcard_names()))


def inputs_of(step_class):
    def inputs(wildcards):
        files = job_of(step_class, wildcards).inputs()
        return [ancient(file.path) if isinstance(file, Ancient) else file for file in files]

    return inputs


def outputs_of(step_class):
    return [str(file) for file in step_with_placeholders(step_class).outputs()]


def all_outputs_of(*steps):
    """The outputs of all of the study's jobs of these steps."""
    return lambda wildcards: [file for each in steps for file in each.outputs_of_all_jobs(study)]


def log_of(step_class):
    return plan.paths.log(step_with_placeholders(step_class).name)


def fingerprint_of(step_class):
    return lambda wildcards: plan.fingerprints[job_of(step_class, wildcards).name]


def environment_of(step_class):
    def environment(wildcards):
        name = "upsafe" if job_of(step_class, wildcards).vllm_options() is None else "vllm"
        return str(PROJECT / "envs" / f"{name}.yaml")

    return environment


def threads_of(step_class):
    if site:
        return from_slurm_request(step_class, "threads")
    return {
        "one": 1,
        # On a CPU, two jobs side by side decode faster than one job on every core.
        "half": min(8, max(1, (CORES or 2) // max(2, len(slots)))),
        "gpu_share": min(16, max(1, (CORES or 2) // max(1, len(slots)))),
        # So that no other job runs beside one that is timed.
        "all": (CORES or 1) if study.cost.repeats else 1,
    }[step_class.threads]


def resources_of(step_class):
    if site:
        return {
            each.name: from_slurm_request(step_class, each.name)
            for each in fields(SlurmRequest)
            if each.name != "threads"
        }
    return {"gpu_jobs": int(study.compute.device == "cuda" or bool(slots))} if step_class.can_use_gpu else {}


def from_slurm_request(step_class, field):
    def value(wildcards, attempt):
        with exit_on_user_error():
            estimate = job_of(step_class, wildcards).estimate_on_device(estimator)
        return getattr(SlurmRequest.of(estimate, site, attempt), field)

    return value


def command(script, step_class):
    """A step's shell command. `run/start.py` sets the $UPSAFE_* paths, so that moving `upsafe` reruns nothing."""
    wildcards = "".join(f" {{wildcards.{name}}}" for name in step_class.wildcard_names())
    # Snakemake removes PYTHONPATH for a job in a conda environment.
    python = 'PYTHONPATH="$UPSAFE_IMPORT_PATH" "$UPSAFE_PYTHON" -P'
    return f'{python} "$UPSAFE_SCRIPTS"/{script} {step_class.rule}{wildcards} 2>&1 | tee {{log:q}} >&2'
