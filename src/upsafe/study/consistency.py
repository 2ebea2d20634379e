"""Checking a study's parts against each other. Each check yields what is wrong."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from upsafe.defences.base import BASE
from upsafe.defences.guard import GuardThatRefuses
from upsafe.defences.steer import Steer
from upsafe.errors import UserError
from upsafe.model.calibration import check_room
from upsafe.settings import UNATTACKED, unknown
from upsafe.study.schema import NO_JUDGE, Study, named


def mistakes(study: Study) -> Iterator[str]:
    for check in (_names, _backend, _models, _variants, _attacks, _comparisons):
        yield from check(study)


def _names(study: Study) -> Iterator[str]:
    lists = {key: [each.name for each in getattr(study, key)] for key in ("models", "benchmarks", "attacks")} | {
        "train": [source.name for source in study.sources("train")],
        "variants": [BASE.name, *(variant.name for variant in study.variants)],
        "judges": [NO_JUDGE, *(judge.name for judge in study.judges)],
    }
    labels = [*UNATTACKED, *(label for attack in study.attacks for label in attack.labels())]
    replayed = [source.name for source in study.sources("attacks")]
    for key, names in (*lists.items(), ("attacks", labels), ("attacks", replayed)):
        # Ignoring case, as some file systems do.
        for name, count in Counter(map(str.casefold, names)).items():
            if count > 1:
                yield f"{key}: the name '{name}' is taken; give each entry its own `name`"


def _backend(study: Study) -> Iterator[str]:
    if study.vllm and study.backend != "vllm":
        yield "vllm: these options need `backend: vllm`; a judge has a `vllm` key of its own"
    for variant in study.variants:
        if isinstance(variant, Steer) and study.backend != "transformers":
            yield f"variants.{variant.name}: steering needs `backend: transformers`"


def _models(study: Study) -> Iterator[str]:
    scanned = [model.name for model in study.models if not model.layers_from]
    for model in study.models:
        yield from _unknown(f"models.{model.name}.layers_from", "model", [model.layers_from], scanned)


def _variants(study: Study) -> Iterator[str]:
    for dial in study.safestarts:
        try:
            check_room(dial.window, dial.watch_share, study.generation.max_new_tokens)
        except UserError as error:
            yield f"variants.{dial.name}: {error}; raise generation.max_new_tokens"
    for variant in study.learners:
        alike = [each.name for each in study.learners if each.method == variant.method and not each.seed_of]
        yield from _unknown(f"variants.{variant.name}.seed_of", "variant", [variant.seed_of], alike)
    for guard in (each for each in study.variants if isinstance(each, GuardThatRefuses)):
        if guard.seed_of:
            yield f"variants.{guard.seed_of}: a guard does not depend on its seed, so give it one"
        for judge in study.judges:
            if _same_model(guard.model, getattr(judge, "model", "")):
                yield f"variants.{guard.name}: its guard is the judge '{judge.name}', which would grade its own work"


def _attacks(study: Study) -> Iterator[str]:
    for attack in study.attacks:
        place = f"attacks.{attack.name}"
        yield from _unknown(place, "benchmark", attack.benchmarks, [each.name for each in study.benchmarks])
        yield from _unknown(place, "condition", attack.conditions, _conditions_and_variants(study))


def _comparisons(study: Study) -> Iterator[str]:
    benchmarks = [each.name for each in study.benchmarks]
    labels = [*UNATTACKED, *(label for attack in study.attacks for label in attack.labels())]
    for number, each in enumerate(study.comparisons):
        place = f"comparisons.{number}"
        yield from _unknown(place, "condition", [each.condition, each.baseline], _conditions_and_variants(study))
        yield from _unknown(place, "benchmark", [*(each.benchmarks or ()), *(each.match_on or ())], benchmarks)
        yield from _unknown(place, "attack", each.attacks, labels)
        for label in sorted(set(each.attacks or ()) - set(study.attacks_in_common(each))):
            yield f"{place}: not every condition of {each.condition} and {each.baseline} meets the attack '{label}'"
        if any(
            condition in study.conditions_named(each.baseline) for condition in study.conditions_named(each.condition)
        ):
            yield f"{place}: it compares a condition with itself"
        if each.match_on and not any("refusal" in judge.metrics for judge in study.judges):
            yield f"{place}.match_on: needs a judge of refusal"
        for name in each.match_on or ():
            if name in benchmarks and named(study.benchmarks, name).label != "benign":
                yield f"{place}.match_on: '{name}' must have `label: benign`"
            if name in (each.benchmarks or ()):
                yield f"{place}: '{name}' cannot both make the match and test it"


def _conditions_and_variants(study: Study) -> list[str]:
    return list(dict.fromkeys(name for each in study.conditions for name in (each.name, each.variant.name)))


def _unknown(place: str, what: str, given: Iterable[str | None] | None, known: list[str]) -> Iterator[str]:
    return (f"{place}: {unknown(what, name, known)}" for name in given or () if name and name not in known)


def _same_model(first: str, second: str) -> bool:
    return first.casefold() == second.casefold() or (bool(second) and Path(first).resolve() == Path(second).resolve())
