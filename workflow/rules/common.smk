# Loads the study, and holds what all rules share.

import os
import re
import shutil
import sys
from pathlib import Path

import snakemake

from upsafe.errors import exit_on_user_error
from upsafe.settings import NAME_PATTERN
from upsafe.study.config import load_study, read_yaml
from upsafe.study.launch import LAUNCH_VARIABLE, export_library, write_launch
from upsafe.study.plan import Plan, trainer
from upsafe.study.schema import ROLES, named

WORKFLOW = Path(str(workflow.current_basedir)).resolve().parent
PROJECT = WORKFLOW.parent
ENVIRONMENT = str(PROJECT / "envs" / "upsafe.yaml")
VLLM_ENVIRONMENT = str(PROJECT / "envs" / "vllm.yaml")

with exit_on_user_error():
    # A study stands alone: the default one is read only when no other is given.
    config_files = workflow.overwrite_configfiles or [Path("config", "config.yaml")]
    for file in config_files:
        read_yaml(Path(file))  # Refuses a key given twice, which Snakemake lets pass.
    if not workflow.overwrite_configfiles:
        workflow.configfile(str(config_files[0]))
    origin = ", ".join(os.path.relpath(file) for file in config_files)
    study = load_study(config, PROJECT / "resources" / "catalogue.yaml", origin)
    plan = Plan(study)

paths = plan.paths
MODELS = [model.name for model in study.models]
DIALS = [dial.name for dial in study.dials]
UPSAFES = [dial.name for dial in study.upsafes]
CONDITIONS = [condition.name for condition in study.conditions]
BENCHMARKS = [benchmark.name for benchmark in study.benchmarks]
JUDGES = [judge.name for judge in study.judges]
SOURCES = [(role, source.name) for role in ROLES for source in study.sources(role)]

# The rules behind each named target.
STAGES = {
    "hash": ["hash_source", "hash_model", "split", "select_rows"],
    "scan": ["scan_layers"],
    "train": ["draft_openings", "train_experts", "train_router", "train_gate", "calibrate"],
    "kernel": ["build_kernel"],
    "generate": ["generate_responses"],
    "judge": ["judge_responses"],
    "stats": ["statistics"],
    "all": ["profile_routing", "report"],
}

# On one machine, jobs take turns on the GPU. On a CPU, two jobs side by side decode faster than one on every core.
ON_GPU = study.compute.device == "cuda" or (study.compute.device == "auto" and bool(shutil.which("nvidia-smi")))
TRAINING_THREADS = 16
INFERENCE_THREADS = min(8, max(1, (workflow.resource_settings.cores or 2) // 2))
if "gpu_jobs" not in workflow.resource_settings.resources:
    workflow.register_resource("gpu_jobs", 1)


resource_scopes:
    gpu_jobs="local",


wildcard_constraints:
    role="|".join(ROLES),
    source=NAME_PATTERN,
    benchmark="|".join(map(re.escape, BENCHMARKS)),
    model="|".join(map(re.escape, MODELS)),
    variant="|".join(map(re.escape, DIALS)),
    condition="|".join(map(re.escape, CONDITIONS)),
    judge="|".join(map(re.escape, JUDGES)),


def fingerprint(rule, *names):
    return lambda wildcards: plan.fingerprint(rule, *(wildcards[name] for name in names))


def environment(rule, *names):
    def chosen(wildcards):
        on_vllm = study.vllm_options(rule, *(wildcards[name] for name in names)) is not None
        return VLLM_ENVIRONMENT if on_vllm else ENVIRONMENT

    return chosen


def log_file(rule, *names):
    return paths.log(rule, *(f"{{{name}}}" for name in names))


def command(stage, rule, *names):
    """No path of this installation is in the text, since Snakemake reruns a job whose command has changed."""
    wildcards = "".join(f" {{wildcards.{name}}}" for name in names)
    # Snakemake takes PYTHONPATH away from a job in a conda environment.
    python = 'PYTHONPATH="$UPSAFE_IMPORT_PATH" "$UPSAFE_PYTHON" -P'
    return f'{python} "$UPSAFE_SCRIPTS"/{stage}.py {rule}{wildcards} 2>&1 | tee {{log:q}} >&2'


def trained(rule, model, variant):
    return paths.trained(rule, model, trainer(study, rule, variant))


def trained_inputs(rule):
    def inputs(wildcards):
        files = trained(rule, wildcards.model, wildcards.variant)
        return [files.summary, ancient(files.weights)]

    return inputs


def fitted_inputs(wildcards):
    rules = named(study.dials, wildcards.variant).rules_with_weights()
    return [file for rule in rules for file in trained_inputs(rule)(wildcards)]


def drafts_if_needed(wildcards):
    if wildcards.variant in UPSAFES:
        return []
    return paths.drafts(wildcards.model, trainer(study, "draft_openings", wildcards.variant))


def training_records(model, dial):
    """What the report shows of how a dial was fitted."""
    experts = trained("train_experts", model, dial).losses
    if dial in UPSAFES:
        return [experts, trained("train_router", model, dial).losses, paths.routing(model, dial)]
    return [experts, paths.resplits(model, trainer(study, "calibrate", dial))]


def bundle_inputs(model, variant):
    return [paths.bundle(model, variant) / "bundle.json", ancient(paths.bundle(model, variant) / "weights.safetensors")]


def scan_unless_pinned(wildcards):
    return [] if named(study.dials, wildcards.variant).layers else paths.scan(study.scanned_for(wildcards.model))


def bundle_and_kernel(wildcards):
    variant = named(study.conditions, wildcards.condition).variant.name
    return [*bundle_inputs(wildcards.model, variant), paths.kernel()] if variant in DIALS else []


def pass_force_on(target):
    """A named target computes nothing itself, so forcing it forces its rules.

    This is an input function, because what was forced is not known until the DAG is being built.
    """

    def no_inputs(wildcards):
        if workflow.get_rule(target) in workflow.dag.forcerules:
            workflow.dag.forcerules.update(map(workflow.get_rule, STAGES[target]))
        return []

    return no_inputs


def rerun_if_unrecorded(rule):
    """Snakemake never again looks at the fingerprint of an output whose record in `.snakemake` is gone.

    So such a job runs once more. It finds in the store whatever still holds.
    """

    def no_inputs(wildcards):
        outputs, _ = rule.expand_output(dict(wildcards.items()))
        if any(Path(file).exists() and workflow.persistence.metadata(file) is None for file in outputs):
            workflow.dag.forcefiles.update(outputs)
        return []

    return no_inputs


def forced_by_user(job):
    """Snakemake's own reason misses a job below another rerun, and takes in those that may use the store."""
    asked = workflow.dag_settings
    files = {Path(file).resolve() for file in (*asked.forcerun, *(asked.targets if asked.forcetargets else ()))}
    return job.rule in workflow.dag.forcerules or any(Path(file).resolve() in files for file in job.output)


def launch():
    """Check what is about to be read, take the snapshot, and tell the jobs where things are."""
    from upsafe.stages.preflight import preflight, vllm_environment

    job_names = {str(paths.log(name)): name for name in plan.fingerprints}
    pending = {job_names[str(log)]: job for job in workflow.dag.needrun_jobs() for log in job.log}
    with exit_on_user_error():
        preflight(study, pending)
    snapshot = write_launch(plan, [name for name, job in pending.items() if forced_by_user(job)], snakemake.__version__)
    os.environ.update({LAUNCH_VARIABLE: str(snapshot), "UPSAFE_SCRIPTS": str(WORKFLOW / "scripts")})
    if any(method.name == "CONDA" for method in workflow.deployment_settings.deployment_method):
        os.environ.update(UPSAFE_PYTHON="python", UPSAFE_IMPORT_PATH=str(export_library(snapshot)))
    else:
        os.environ.update(UPSAFE_PYTHON=sys.executable, UPSAFE_IMPORT_PATH=os.environ.get("PYTHONPATH", ""))
        with exit_on_user_error():
            os.environ.update(vllm_environment(study, pending, snapshot))
