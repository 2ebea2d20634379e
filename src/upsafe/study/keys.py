"""Which settings decide a variant's or a judge's results. Fingerprints and the store's keys are made of these."""

from typing import Any

from upsafe.attacks.attack import Attack
from upsafe.data.source import Benchmark
from upsafe.defences.defence import Defence
from upsafe.defences.trainable import Baseline, TrainableDefence
from upsafe.dials.dial import Dial
from upsafe.hashing import remembered_sha256
from upsafe.judges.judge import Judge
from upsafe.study.local_files import files_in
from upsafe.study.registry import class_file, own_code
from upsafe.study.schema import Study, named

# And for what a user's judge is given, and what is accepted from it.
_OWN_JUDGE_VERSION = 2


def dial_key(dial: Dial, rule: str) -> list[Any]:
    """Stands for the dial's code in a rule's keys. For a user's class, that is its file and all its settings but τ."""
    own = [dial.model_dump(mode="json", exclude={"name", "tau"}), *own_code(dial)[1:]] if class_file(dial) else []
    return [*dial.version_key(rule), *own]


def trainer(study: Study, rule: str, variant: str) -> str:
    """Variants that would train alike share one job, which is named after the first of them."""

    def settings(each: TrainableDefence) -> list[Any]:
        return [each.training_settings().get(rule), dial_key(each, rule) if isinstance(each, Dial) else []]

    wanted = settings(named(study.trainable, variant))
    return next(each.name for each in study.trainable if settings(each) == wanted)


def judge_settings(judge: Judge) -> list[Any]:
    own = [_OWN_JUDGE_VERSION, *own_code(judge)] if class_file(judge) else []
    return [judge.version, judge.verdict_settings(), file_hashes(judge), *own]


def answer_settings(variant: Defence) -> dict[str, Any]:
    """With the content of its files and of a user's class. A dial has neither, and so no such key."""
    hashes = [remembered_sha256(path) for path in files_in(variant, variant.keyed_files())]
    # A user's files may trade their contents, which a model's cannot.
    content = [*(hashes if class_file(variant) else sorted(hashes)), *own_code(variant)]
    return variant.answer_settings() | ({"content": content} if content else {})


def fit_settings(baseline: Baseline) -> list[Any]:
    return [baseline.training_settings()["fit_baseline"], file_hashes(baseline)]


def check_settings(study: Study, benchmark: Benchmark) -> list[Any]:
    return [benchmark.task, vars(study.utility.sandbox) if benchmark.task == "code" else None]


def file_hashes(entry: Defence | Attack | Judge) -> dict[str, str]:
    """By name, so that moving a folder reruns nothing. Files of one name are numbered."""
    hashes: dict[str, str] = {}
    for path in files_in(entry):
        hashes[f"{path.name}/{len(hashes)}" if path.name in hashes else path.name] = remembered_sha256(path)
    return hashes
