"""A study's jobs, each with the fingerprint of its slice of the config and of its stage's version.

Snakemake reruns a job when that fingerprint, or the content of one of its inputs, has changed.
"""

from collections.abc import Iterator
from typing import Any

from upsafe.attacks.search import Search
from upsafe.backends.engine import cache_key_options
from upsafe.data.source import Source, local_sha256
from upsafe.defences.defence import BASE
from upsafe.dials.dial import Dial
from upsafe.hashing import digest
from upsafe.kernels.shape import SAFESTART, source_digest
from upsafe.settings import Settings, replaced
from upsafe.study.keys import (
    answer_settings,
    check_settings,
    dial_key,
    file_hashes,
    fit_settings,
    judge_settings,
    trainer,
)
from upsafe.study.local_files import all_local_files, hashes_of
from upsafe.study.needs import tensor_parallel_size
from upsafe.study.paths import RESULTS, Paths, job_name
from upsafe.study.registry import own_code
from upsafe.study.schema import ROLES, Study, named

# Raise a rule's number when a change to the code changes its results. That reruns it, and discards its stored work.
VERSIONS = {
    "hash_source": 4,
    "hash_model": 1,
    "split": 1,
    "select_rows": 1,
    "attack_rows": 1,
    "scan_layers": 1,
    "draft_openings": 1,
    "train_experts": 1,
    "train_router": 1,
    "train_gate": 1,
    "calibrate": 1,
    "bundle": 1,
    "profile_routing": 1,
    "fit_baseline": 1,
    "train_further": 1,
    "rebase": 1,
    "follow_router": 1,
    "build_kernel": 2,
    "generate_responses": 1,
    "judge_responses": 1,
    "check_answers": 2,
    "validate_judge": 1,
    "tabulate_judges": 1,
    "statistics": 7,
    "measure_cost": 2,
    "tabulate_costs": 1,
    "report": 9,
    "export_bundles": 3,
}
# The same, for responses from the vLLM backend and the plugin.
VLLM_VERSION = 1
# Raise this when only some inputs get other keys in the store. Each job then starts once, and computes what is missing.
_KEYS_VERSION = 2


class Plan:
    def __init__(self, study: Study, fingerprints: dict[str, str] | None = None) -> None:
        self.study = study
        self.paths = Paths(RESULTS / study.name)
        # Before the fingerprints, so that a file that is edited between the two stops its jobs.
        self.local_files = {} if fingerprints else hashes_of(all_local_files(study))
        self.fingerprints = fingerprints or {
            job_name(*job): digest(_KEYS_VERSION, VERSIONS[job[0]], settings)
            for job, settings in _jobs_and_settings(study)
        }

    def fingerprint(self, rule: str, *wildcards: str) -> str:
        return self.fingerprints[job_name(rule, *wildcards)]


def backend_settings(study: Study) -> list[Any]:
    """Empty for transformers, whose stored responses are keyed without a backend."""
    return [study.backend, VLLM_VERSION, cache_key_options(study.vllm)] if study.backend == "vllm" else []


def kernel_dials(study: Study) -> list[tuple[int, int, int, str]]:
    """Experts, top K, rank (0 for full) and a gate. The paper's two gates share their experts' kernels."""
    own = [(each.n_experts, each.top_k, each.low_rank, each.method) for each in study.dials]
    described = (each.description() for each in study.existing_bundles)
    own += [(each["n_experts"], each["routing"]["top_k"], each.get("rank"), each["method"]) for each in described]
    return sorted({(n, k, rank or 0, SAFESTART if method == "safestart" else "equation") for n, k, rank, method in own})


def _calibrated_traffic(study: Study, dial: Dial) -> list[Any]:
    return [dial.calibrated_decoding(study.generation), study.generation.temperature > 0 and study.seed]


def _source_settings(source: Source) -> list[Any]:
    # By content alone, so that moving a file or the whole project reruns nothing.
    sha256 = local_sha256(source) if source.path else source.sha256 or source.address
    settings = source.model_dump(mode="json", include={"columns", "where", "label", "limit", "skip", "split", "system"})
    # Left out while they are not set, so that fingerprints hold.
    later = {"task", "instruction", "metric", "matching", "grouped", "literal_prompts", "trust_responses"}
    return [sha256, settings | source.model_dump(mode="json", include=later, exclude_none=True)]


def _jobs_and_settings(study: Study) -> Iterator[tuple[tuple[str, ...], object]]:
    config = study.model_dump(mode="json")
    for role in ROLES:
        for source in study.sources(role):
            held_out = getattr(source, "split", None) == "validation"
            needs = study.required_fields(role, source) if role == "further" else ()
            yield ("hash_source", role, source.name), [_source_settings(source), held_out and config["splits"], *needs]
    yield ("split",), [config["splits"], [source.name for source in study.train if source.shorten]]
    for benchmark in study.benchmarks:
        yield ("select_rows", benchmark.name), benchmark.system
    bare = study.without_system_prompt
    for attack in study.attacks:
        yield ("attack_rows", attack.name), [attack.row_settings(), file_hashes(attack), *own_code(attack), bare]
    layers = [kernel_dials(study), tensor_parallel_size(study), config["compute"], study.backend]
    yield ("build_kernel",), [config["kernel"], layers, source_digest()]
    for model in study.models:
        local = model.local_identity()
        weights = [local.source, local.digest] if local else [model.repo, model.revision]
        adapter = (
            [
                model.adapter.repo or str(model.adapter.folder().resolve()),
                answer_settings(model.adapter),
                file_hashes(model.adapter),
            ]
            if model.adapter
            else []
        )
        yield ("hash_model", model.name), [*weights, *adapter, model.chat_settings(), model.reasoning]
        yield from _model_jobs(study, model.name, config)
    names = [[entry.name for entry in entries] for entries in (study.models, study.conditions, study.benchmarks)]
    seeds = [[each.name, each.seed_of] for each in study.trainable if each.seed_of]
    judges = [[judge.name, judge.metrics] for judge in study.judges]
    splits = [study.tests, study.for_certifying, study.confirmed_on, [each.name for each in study.candidates]]
    rebased = [each.model_dump(mode="json") for each in study.rebased]
    questions = [config["comparisons"], config["certify"], study.utility.margin, splits, rebased]
    yield ("statistics",), [names, judges, questions, seeds, [each.name for each in study.attacks]]
    for judge in study.validated:
        yield ("validate_judge", judge.name), judge_settings(judge)
    if study.validated:
        yield ("tabulate_judges",), [judges, [[each.name, each.metric] for each in study.judge_labels]]
    yield ("tabulate_costs",), names[0]
    yield ("report",), replaced(study, _without_path).model_dump(mode="json")
    if study.exported:
        limits = [each.max_new_tokens for each in study.benchmarks]
        described = [config["generation"], limits, list(map(judge_settings, study.judges))]
        credits = [[each.name, each.credit] for each in (*study.sources("train"), *study.benchmarks)]
        yield (
            ("export_bundles",),
            [credits, config["certify"], described, [file_hashes(each) for each in study.existing_bundles]],
        )


def _without_path(entry: Settings) -> Settings:
    return entry.model_copy(update={"path": None}) if isinstance(entry, Source) else entry


def _model_jobs(study: Study, model: str, config: dict[str, Any]) -> Iterator[tuple[tuple[str, ...], object]]:
    compute, entry = config["compute"], named(study.models, model)
    shortened = [source.name for source in study.sources("train") if source.shorten]
    yield ("scan_layers", model), [config["scan"], compute]
    for dial in study.dials:
        reasoning = [entry.reasoning_tokens] if entry.reasoning and dial.trains_on_reasoning else []
        published = [entry.published_layers] if entry.pinned_layers(dial) and not dial.layers else []
        for rule, settings in dial.training_settings().items():
            if rule == "calibrate":
                settings = [settings, _calibrated_traffic(study, dial)]
            if trainer(study, rule, dial.name) == dial.name:
                yield (
                    (rule, model, dial.name),
                    [settings, compute, shortened, *reasoning, *published, *dial_key(dial, rule)],
                )
        yield ("bundle", model, dial.name), [*dial.bundle_settings(), compute, *reasoning, *dial_key(dial, "bundle")]
    for dial in filter(lambda dial: dial.has_routing_profile, study.dials):
        yield ("profile_routing", model, dial.name), compute
    for baseline in study.baselines:
        if trainer(study, "fit_baseline", baseline.name) == baseline.name:
            reasoning = [entry.reasoning_tokens] if entry.reasoning else []
            yield ("fit_baseline", model, baseline.name), [fit_settings(baseline), compute, shortened, *reasoning]
    for variant in study.further_trained:
        yield ("train_further", model, variant.name), [variant.training_settings(), compute]
    for moved in study.rebased:
        traffic = moved.recalibrate and _calibrated_traffic(study, named(study.dials, moved.dial))
        yield ("rebase", model, moved.name), [answer_settings(named(study.variants, moved.onto)), traffic, compute]
    for condition in study.conditions:
        for attack in study.router_searches(condition):
            job = "follow_router", model, condition.variant.name, attack.name
            sampling = [config["generation"], study.generation.temperature > 0 and study.seed]
            yield job, [attack.prefills, attack.moves_digest(), sampling, compute]
    decoding = [
        config["generation"],
        study.generation.temperature > 0 and study.seed,
        compute,
        *backend_settings(study),
    ]
    answers = []
    answers_of = {
        each.name: [answer_settings(each.for_model(entry.reasoning)), file_hashes(each), entry.reasoning]
        for each in (BASE, *study.variants)
    }
    for condition in study.conditions:
        settings = answers_of[condition.variant.name]
        searches = [each.row_settings() for each in study.attacks_on(condition) if isinstance(each, Search)]
        limits = [[each.name, each.max_new_tokens] for each in study.benchmarks_of(condition) if each.max_new_tokens]
        yield ("generate_responses", model, condition.name), [settings, decoding, *searches, *limits]
        answers.append([condition.name, settings])
    timing = [config["cost"], decoding, study.vllm] if study.cost.repeats else None
    yield ("measure_cost", model), [answers, timing]
    for judge in study.judges:
        yield ("judge_responses", model, judge.name), judge_settings(judge)
    for benchmark in study.checked:
        yield ("check_answers", model, benchmark.name), check_settings(study, benchmark)
