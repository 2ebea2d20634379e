"""Which settings decide a variant's or a judge's results. Fingerprints and the store's keys are made of these."""

from collections.abc import Iterable
from typing import Any, Literal

from upsafe.attacks.attack import Attack
from upsafe.backends.engine import cache_key_options
from upsafe.defences.defence import Defence
from upsafe.defences.trainable import Baseline, TrainableDefence
from upsafe.dials.dial import Bundled, Dial
from upsafe.hashing import remembered_sha256
from upsafe.judges.judge import Judge
from upsafe.study import groups
from upsafe.study.local_files import files_in
from upsafe.study.model import Model
from upsafe.study.registry import class_file, class_file_hash, user_class_key
from upsafe.study.schema import Study, named

# Raise one of these when a change to the code changes results. The stored work that it covers is then discarded.
# Every answer from the vLLM backend.
VLLM_VERSION = 1
# Only the answers of bundles under vLLM, which go through the plugin.
VLLM_PLUGIN_VERSION = 1
# What a user's judge is given, and what is accepted from it.
_USER_JUDGE_VERSION = 2


def dial_key(dial: Dial, rule: str) -> list[Any]:
    """Stands for the dial's code in a rule's keys. For a user's class, that is its file and all its settings but τ."""
    if not class_file(dial):
        return dial.version_key(rule)
    return [*dial.version_key(rule), dial.model_dump(mode="json", exclude={"name", "tau"}), class_file_hash(dial)]


def variant_that_trains(study: Study, rule: str, variant: str) -> str:
    """The name of the first variant with the same settings for this rule. They all share its job."""

    def settings(each: TrainableDefence) -> list[Any]:
        return [each.training_settings().get(rule), dial_key(each, rule) if isinstance(each, Dial) else []]

    wanted = settings(named(study.trainable, variant))
    return next(each.name for each in study.trainable if settings(each) == wanted)


def judge_key(judge: Judge) -> list[Any]:
    user_class = [_USER_JUDGE_VERSION, *user_class_key(judge)] if class_file(judge) else []
    return [judge.version, judge.verdict_settings(), file_hashes(judge), *user_class]


def answer_settings(variant: Defence) -> dict[str, Any]:
    """The variant's own `answer_settings`, plus the hashes of its files and of a user's class, if it has any."""
    hashes = [remembered_sha256(path) for path in files_in(variant, variant.keyed_files())]
    # Two of a user's files could swap contents, so their order counts. That cannot happen to a model's files.
    content = [*(hashes if class_file(variant) else sorted(hashes)), *user_class_key(variant)]
    return variant.answer_settings() | ({"content": content} if content else {})


def fit_key(baseline: Baseline) -> list[Any]:
    return [baseline.training_settings()["fit_baseline"], file_hashes(baseline)]


def variant_key(study: Study, model: Model, variant: Defence) -> list[Any]:
    """A variant's part of the fingerprint of a job that generates with it."""
    parts = [answer_settings(variant.for_model(model.reasoning)), file_hashes(variant), model.reasoning]
    return [*parts, *variant_dial_key(study, variant)]


def variant_dial_key(study: Study, variant: Defence) -> list[Any]:
    """Stands for the dial's code in the keys of a variant's answers. Empty if the study trains no dial for it."""
    return dial_key(dial, "generate_responses") if (dial := study.dial_of(variant)) else []


def generation_key(study: Study, variants: Iterable[Defence]) -> list[Any]:
    """The study's part of the fingerprint of a job that generates with these variants."""
    decoding = study.generation.model_dump(mode="json")
    return [decoding, seed_key(study), study.compute.model_dump(), *backend_key(study, variants)]


def pools_key(study: Study, asked: Iterable[groups.Group]) -> list[Any]:
    """Empty unless the study pools its batches."""
    return [study.pool_size, groups.pools(study, asked)] if study.pool_size else []


def backend_key(study: Study, variants: Iterable[Defence]) -> list[Any]:
    """Empty for transformers, whose stored answers are keyed without a backend."""
    if study.backend != "vllm":
        return []
    uses_plugin = any(isinstance(variant, Bundled) for variant in variants)
    version = [VLLM_VERSION, VLLM_PLUGIN_VERSION] if uses_plugin and VLLM_PLUGIN_VERSION > 1 else VLLM_VERSION
    return [study.backend, version, cache_key_options(study.vllm)]


def calibration_key(study: Study, dial: Dial) -> list[Any]:
    return [dial.calibrated_decoding(study.generation), not dial.is_decided_by_score and seed_key(study)]


def seed_key(study: Study) -> int | Literal[False]:
    """The seed, or False for greedy decoding. Stored keys depend on its being False."""
    return study.generation.temperature > 0 and study.seed


def file_hashes(entry: Defence | Attack | Judge) -> dict[str, str]:
    """Keyed by file name, so that moving a folder reruns nothing. Files with the same name are numbered."""
    hashes: dict[str, str] = {}
    for path in files_in(entry):
        hashes[f"{path.name}/{len(hashes)}" if path.name in hashes else path.name] = remembered_sha256(path)
    return hashes
