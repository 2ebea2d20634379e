# Loads the study, and holds what all rules share.

import os
import re
from pathlib import Path

from upsafe.defences.base import BASE
from upsafe.errors import exit_on_user_error
from upsafe.settings import NAME_PATTERN
from upsafe.study.config import load_study, read_yaml
from upsafe.study.launch import LAUNCH_VARIABLE, Launch
from upsafe.study.lock import Lock
from upsafe.study.plan import Plan, trainer
from upsafe.study.project import DEFAULT_CONFIG, on_site
from upsafe.study.schema import ROLES, named
from upsafe.study.site import active_site

WORKFLOW = Path(str(workflow.current_basedir)).resolve().parent
PROJECT = WORKFLOW.parent
ENVIRONMENT = str(PROJECT / "envs" / "upsafe.yaml")
VLLM_ENVIRONMENT = str(PROJECT / "envs" / "vllm.yaml")

with exit_on_user_error():
    if workflow.remote_exec:
        # Each Slurm job reads these files again, perhaps days after the config was edited.
        snapshot = Launch.read(Path(os.environ[LAUNCH_VARIABLE]))
        site, study, lock = snapshot.site, snapshot.study, None
        plan = Plan(study, snapshot.fingerprints)
    else:
        # A study stands alone: the default one is read only when no other is given.
        config_files = [Path(file) for file in workflow.overwrite_configfiles] or [DEFAULT_CONFIG]
        for file in config_files:
            read_yaml(file)  # Refuses a key given twice, which Snakemake lets pass.
        if not workflow.overwrite_configfiles:
            workflow.configfile(str(DEFAULT_CONFIG))
        origin, site = ", ".join(map(os.path.relpath, config_files)), active_site()
        study = on_site(load_study(config, PROJECT / "resources" / "catalogue.yaml", origin), site)
        plan, lock = Plan(study), Lock.beside(Path(os.path.relpath(config_files[0])), study)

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
        on_vllm = study.vllm_options(rule, *(wildcards[name] for name in names)) is not None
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
    if dial in UPSAFES:
        rules = named(study.dials, dial).fitting()
        return [*(trained(rule, model, dial).losses for rule in rules), paths.routing(model, dial)]
    return [trained("train_experts", model, dial).losses, paths.resplits(model, trainer(study, "calibrate", dial))]


def bundle_inputs(model, variant):
    folder = (paths.rebased if variant in REBASED else paths.bundle)(model, variant)
    return [folder / "bundle.json", ancient(folder / "weights.safetensors")]


def scan_unless_pinned(wildcards):
    pinned = named(study.models, wildcards.model).pinned_layers(named(study.dials, wildcards.variant))
    return [] if pinned else paths.scan(study.scanned_for(wildcards.model))


def extra_records(wildcards):
    name = named(study.rebased, wildcards.variant).dial if wildcards.variant in REBASED else wildcards.variant
    return [paths.records("train", source.name) for source in named(study.learners, name).extra_train or ()]


def further_model(model, variant):
    return [paths.trained("train_further", model, variant).summary] if variant in FURTHER_TRAINED else []


def further_records(wildcards):
    return paths.records("further", named(study.further_trained, wildcards.variant).data.name)


def rebase_inputs(wildcards):
    variant = named(study.rebased, wildcards.variant)
    return bundle_inputs(wildcards.model, variant.dial) + further_model(wildcards.model, variant.onto)


def labelled_records(wildcards):
    return [paths.records("labels", source.name) for source in study.labels_for(named(study.judges, wildcards.judge))]


def generations_of_benchmark(wildcards):
    return [paths.generations(wildcards.model, each.name) for each in study.conditions_answering(wildcards.benchmark)]


def baseline_inputs(model, variant):
    files = trained("fit_baseline", model, variant)
    return [files.summary, ancient(files.weights)]


def attack_inputs(wildcards):
    attack = named(study.attacks, wildcards.attack)
    own = [paths.records("attacks", attack.source.name)] if attack.kind == "replay" else []
    return own + [paths.records("benchmarks", name) for name in study.attacked_benchmarks(attack)]


def condition_inputs(wildcards):
    condition = named(study.conditions, wildcards.condition)
    model, variant = wildcards.model, condition.variant
    files = [paths.rows(benchmark.name) for benchmark in study.benchmarks_of(condition)]
    files += [paths.attack_rows(attack.name) for attack in study.attacks_on(condition)]
    files += further_model(model, variant.name)
    files += [paths.leads(model, variant.name, attack.name) for attack in study.router_searches(condition)]
    if variant.name in DIALS + REBASED:
        # Not `ancient`: below a job that will run, Snakemake would look at no fingerprint, and then run nothing.
        files += [*bundle_inputs(model, variant.name), paths.kernel()]
    if variant.name in BASELINES:
        files += baseline_inputs(model, variant.name)
    # It starts from the base model's stored answers, so it waits for them.
    return files + ([paths.generations(model, BASE.name)] if variant.source == "base" and variant != BASE else [])
