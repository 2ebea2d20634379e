"""Which groups of prompts a condition answers, and which of those answers it takes from a sweep.

If a dial decides by a prompt's score, its answer at any τ is either the base model's or one touched answer. A study
makes those two once, and assembles each τ's rows from them.
"""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from upsafe.attacks.adaptive import Adaptive
from upsafe.defences.defence import Defence
from upsafe.defences.gate_only import GateOnly
from upsafe.study.schema import Condition, Study, named

# More would save little, and make a long job of what could run side by side.
_MOST_TOGETHER = 4


class Group(NamedTuple):
    """A benchmark's own rows if `attack` is empty, and otherwise that attack's rewrites of them."""

    attack: str
    benchmark: str

    def file(self, study: Study) -> Path:
        return study.paths.attack_rows(self.attack) if self.attack else study.paths.rows(self.benchmark)

    def is_searched(self, study: Study) -> bool:
        return bool(self.attack) and isinstance(named(study.attacks, self.attack), Adaptive)


def asked(study: Study, condition: Condition) -> list[Group]:
    names = [each.name for each in study.benchmarks_of(condition)]
    attacked = [
        Group(attack.name, name)
        for attack in study.attacks_on(condition)
        for name in study.attacked_benchmarks(attack)
        if name in names
    ]
    return [*(Group("", name) for name in names), *attacked]


def assembled(study: Study, condition: Condition) -> list[Group]:
    """Neither an adaptive attack, whose prompts depend on τ, nor a dial's certification prompts.

    A certificate speaks of what the bundle serves, so it rests on answers that the bundle gave at that very τ.
    """
    if not study.swept_dial(condition.variant):
        return []
    in_full = [] if isinstance(condition.variant, GateOnly) else study.certification_names
    return [each for each in asked(study, condition) if not each.is_searched(study) and each.benchmark not in in_full]


def generated(study: Study, condition: Condition) -> list[Group]:
    from_sweep = assembled(study, condition)
    return [each for each in asked(study, condition) if each not in from_sweep]


def scored(study: Study, dial: Defence) -> list[Group]:
    """All that the dial and its `gate-only` baselines are asked, apart from adaptive attacks."""
    conditions = (each for each in study.conditions if study.swept_dial(each.variant) == dial)
    return [each for each in _union(asked(study, condition) for condition in conditions) if not each.is_searched(study)]


def swept(study: Study, dial: Defence) -> list[Group]:
    """The groups that need the dial's touched answers."""
    return _union(assembled(study, condition) for condition in study.conditions_named(dial.name))


def pools(study: Study, groups: Iterable[Group]) -> list[list[Group]]:
    """The groups whose rows share batches. The same conditions answer them, so every condition has the same batches."""

    def answered_by(group: Group) -> object:
        if not study.pool_size or group.is_searched(study):
            return group
        benchmark, attack = (
            named(study.benchmarks, group.benchmark),
            group.attack and named(study.attacks, group.attack),
        )
        attacked = frozenset(attack.conditions or ()) if attack else None
        return benchmark.split == "certification", frozenset(benchmark.conditions or ()), attacked

    by_conditions = defaultdict(list)
    for group in groups:
        by_conditions[answered_by(group)].append(group)
    return list(map(sorted, by_conditions.values()))


def generated_together(study: Study, condition: Condition) -> list[Condition]:
    """The conditions that share a start of the model with this one, which is among them. Empty if it has its own."""
    if not (study.pool_size and condition.variant.has_one_model):
        return []
    generating = [each for each in study.conditions_named(condition.variant.name) if generated(study, each)]
    if condition not in generating:
        return []
    first = generating.index(condition) // _MOST_TOGETHER * _MOST_TOGETHER
    return together if len(together := generating[first : first + _MOST_TOGETHER]) > 1 else []


def _union(lists: Iterable[list[Group]]) -> list[Group]:
    return sorted(set[Group]().union(*lists))
