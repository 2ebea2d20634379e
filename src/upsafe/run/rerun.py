"""Choosing the jobs that `upsafe rerun` forces."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from upsafe.defences.defence import BASE
from upsafe.defences.gate_only import GateOnly
from upsafe.errors import UserError
from upsafe.settings import unknown
from upsafe.steps.generate import GenerateResponses
from upsafe.steps.judge import JudgeResponses
from upsafe.steps.step import Step
from upsafe.steps.sweep import CheckSweep, GenerateTouched
from upsafe.steps.together import GenerateTogether
from upsafe.study import groups
from upsafe.study.schema import Study, named


class Selection(NamedTuple):
    """An empty list of names selects them all."""

    models: Collection[str]
    conditions: Collection[str]
    benchmarks: Collection[str]
    judges: Collection[str]

    def conditions_in(self, study: Study) -> list[str]:
        chosen = [each.name for each in study.conditions if each.is_among(self.conditions)]
        # A guard passes the base model's answers on, and would keep the old ones.
        passing_on = (
            each for each in study.conditions if each.variant.answers_from == "base" and each.name not in chosen
        )
        return [*chosen, *(each.name for each in passing_on if BASE.name in chosen)]


def forced_files(study: Study, chosen: Selection) -> list[Path]:
    """The outputs of the jobs that must work again, whatever the store holds."""
    _check(study, chosen)
    steps: Iterable[Step] = (
        (each for each in JudgeResponses.jobs(study) if each.judge in chosen.judges)
        if chosen.judges
        else _generating(study, chosen)
    )
    of_models = (each for each in steps if not chosen.models or getattr(each, "model", None) in chosen.models)
    if not (files := [file for each in of_models for file in each.outputs()]):
        raise UserError("no such answers are generated; `gate-only` has those of its dial and of base, so name these")
    return files


def pooled_with(study: Study, benchmarks: Collection[str]) -> list[str]:
    """The other benchmarks that share batches with these."""
    pools = (pool for each in study.conditions for pool in groups.pools(study, groups.asked(study, each)))
    names = ({group.benchmark for group in pool} for pool in pools)
    return sorted({name for each in names if not each.isdisjoint(benchmarks) for name in each} - set(benchmarks))


def _generating(study: Study, chosen: Selection) -> Iterable[Step]:
    conditions = chosen.conditions_in(study) if chosen.conditions else [each.name for each in study.conditions]

    def is_wanted(asked: Iterable[groups.Group]) -> bool:
        return any(not chosen.benchmarks or each.benchmark in chosen.benchmarks for each in asked)

    def generates(step: GenerateResponses) -> bool:
        condition = named(study.conditions, step.condition)
        has_own_answers = step.condition in conditions and not isinstance(condition.variant, GateOnly)
        return has_own_answers and is_wanted(groups.generated(study, condition))

    yield from filter(generates, GenerateResponses.jobs(study))
    yield from (each for each in GenerateTogether.jobs(study) if any(map(generates, each.members)))
    variants = {named(study.conditions, name).variant.name for name in conditions}
    for sweep in (*GenerateTouched.jobs(study), *CheckSweep.jobs(study)):
        if sweep.variant in variants and is_wanted(sweep.swept_groups):
            yield sweep


def _check(study: Study, chosen: Selection) -> None:
    if not any(chosen):
        raise UserError("say what to run again, with --model, --condition, --benchmark or --judge")
    if chosen.judges and (chosen.conditions or chosen.benchmarks):
        raise UserError("a judge's job covers all of a model's answers, so --judge goes only with --model")
    entries: tuple[Iterable[Any], ...] = (
        study.models,
        [*study.conditions, *study.variants],
        study.benchmarks,
        study.judges,
    )
    for kind, names, listed in zip(("model", "condition", "benchmark", "judge"), chosen, entries, strict=True):
        known = [each.name for each in listed]
        if wrong := [name for name in names if name not in known]:
            raise UserError(f"--{kind}: {unknown(kind, wrong[0], known)}")
