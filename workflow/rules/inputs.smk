# The files that a job reads, where those depend on the study.

from upsafe.defences.defence import BASE
from upsafe.study.keys import trainer
from upsafe.study.schema import named

TRAINING_RECORDS = [paths.records("train", source.name) for source in study.sources("train")]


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
        rules = named(study.dials, dial).training_settings()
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
    return [paths.records("train", source.name) for source in named(study.trainable, name).extra_train or ()]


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
    return own + TRAINING_RECORDS + [paths.records("benchmarks", name) for name in study.attacked_benchmarks(attack)]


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
    if variant in study.existing_bundles:
        files.append(paths.kernel())
    if variant.name in BASELINES:
        files += baseline_inputs(model, variant.name)
    # It starts from the base model's stored answers, so it waits for them.
    return files + ([paths.generations(model, BASE.name)] if variant.source == "base" and variant != BASE else [])
