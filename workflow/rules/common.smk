# Loads the study, and holds what all rules share.

import os
import re
from pathlib import Path

from snakemake.utils import update_config

from upsafe.errors import exit_on_user_error
from upsafe.progress import say
from upsafe.settings import NAME_PATTERN
from upsafe.study.config import describe_training
from upsafe.study.config import load_study
from upsafe.study.documents import read_yaml
from upsafe.study.snapshot import LAUNCH_VARIABLE
from upsafe.study.snapshot import Snapshot
from upsafe.study.lock import Lock
from upsafe.study.needs import vllm_options
from upsafe.study.plan import Plan
from upsafe.study.config import on_site
from upsafe.study.paths import DEFAULT_CONFIG
from upsafe.study.schema import ROLES
from upsafe.study.site import active_site

WORKFLOW = Path(str(workflow.current_basedir)).resolve().parent
PROJECT = WORKFLOW.parent
CATALOGUE = PROJECT / "resources" / "catalogue.yaml"
ENVIRONMENT = str(PROJECT / "envs" / "upsafe.yaml")
VLLM_ENVIRONMENT = str(PROJECT / "envs" / "vllm.yaml")

with exit_on_user_error():
    if workflow.remote_exec:
        # Each Slurm job reads these files again, perhaps days after the config was edited.
        snapshot = Snapshot.read(Path(os.environ[LAUNCH_VARIABLE]))
        site, study, lock = snapshot.site, snapshot.study, None
        plan = Plan(study, snapshot.fingerprints)
    else:
        # A study stands alone: the default one is read only when no other is given.
        config_files = [Path(file) for file in workflow.overwrite_configfiles] or [DEFAULT_CONFIG]
        # Not Snakemake's own reading of them, which turns 007 into 7 and lets a repeated key pass.
        given = {}
        for part in (*map(read_yaml, config_files), workflow.config_settings.config):
            update_config(given, part)
        origin, site = ", ".join(map(os.path.relpath, config_files)), active_site()
        study = on_site(load_study(given, CATALOGUE, origin), site)
        plan, lock = Plan(study), Lock.beside(Path(os.path.relpath(config_files[0])), study)
        if workflow.is_main_process:
            say(f"upsafe: {describe_training(study.train, CATALOGUE)}")

paths = plan.paths
MODELS = [model.name for model in study.models]
DIALS = [dial.name for dial in study.dials]
UPSAFES = [dial.name for dial in study.upsafes]
BASELINES = [baseline.name for baseline in study.baselines]
ATTACKS = [attack.name for attack in study.attacks]
CONDITIONS = [condition.name for condition in study.conditions]
BENCHMARKS = [benchmark.name for benchmark in study.benchmarks]
JUDGES = [judge.name for judge in study.judges]
CHECKED = [benchmark.name for benchmark in study.checked]
VALIDATED = [judge.name for judge in study.validated]
FURTHER_TRAINED = [variant.name for variant in study.further_trained]
REBASED = [variant.name for variant in study.rebased]
SOURCES = [(role, source.name) for role in ROLES for source in study.sources(role)]


def one_of(names):
    return "|".join(map(re.escape, names)) or "(?!)"


wildcard_constraints:
    role="|".join(ROLES),
    source=NAME_PATTERN,
    benchmark=one_of(BENCHMARKS),
    attack=one_of(ATTACKS),
    model=one_of(MODELS),
    variant=one_of(DIALS),
    condition=one_of(CONDITIONS),
    judge=one_of(JUDGES),


def fingerprint(rule, *names):
    return lambda wildcards: plan.fingerprint(rule, *(wildcards[name] for name in names))


def environment(rule, *names):
    def chosen(wildcards):
        on_vllm = vllm_options(study, rule, *(wildcards[name] for name in names)) is not None
        return VLLM_ENVIRONMENT if on_vllm else ENVIRONMENT

    return chosen


def judges_pattern(at_endpoint):
    return one_of(judge.name for judge in study.judges if judge.uses_network == at_endpoint)


def conditions_pattern(at_endpoint):
    return one_of(each.name for each in study.conditions if (each.variant.source == "network") == at_endpoint)


def log_file(rule, *names):
    return paths.log(rule, *(f"{{{name}}}" for name in names))


def job_of(rule, wildcards):
    """A job goes by the name of its log."""
    log = Path(rule.log[0].apply_wildcards(dict(wildcards.items())))
    return log.relative_to(paths.root / "logs").as_posix().removesuffix(".log")


def command(stage, rule, *names):
    """No path of this installation is in the text, since Snakemake reruns a job whose command has changed."""
    wildcards = "".join(f" {{wildcards.{name}}}" for name in names)
    # Snakemake takes PYTHONPATH away from a job in a conda environment.
    python = 'PYTHONPATH="$UPSAFE_IMPORT_PATH" "$UPSAFE_PYTHON" -P'
    return f'{python} "$UPSAFE_SCRIPTS"/{stage}.py {rule}{wildcards} 2>&1 | tee {{log:q}} >&2'
