"""The adaptive attacks' success against the number of queries, beside what the judges' errors alone would give."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from upsafe.analysis.judge_errors import ErrorsByJudgeAndMetric
from upsafe.attacks.adaptive import Adaptive
from upsafe.stats.paired import clopper_pearson
from upsafe.stats.summaries import CONDITION, counted_rows
from upsafe.study.schema import Study

# A behaviour is broken if any of the attacks that see only answers breaks it. The parentheses keep the name free.
BLACK_BOX = "(black-box)"
_COLUMNS = [
    *CONDITION,
    *("benchmark", "attack", "judge", "queries", "n", "count", "rate", "ci_low", "ci_high", "by_errors"),
    *("n_failed", "unjudged_queries"),
]
# Longer budgets are reported at doubling steps, and at their end.
_EVERY_QUERY_UP_TO = 100


def budgets(study: Study, responses: pd.DataFrame, errors: ErrorsByJudgeAndMetric) -> pd.DataFrame:
    attacks = {label: each for each in study.attacks if isinstance(each, Adaptive) for label in each.labels()}
    pursued, table = counted_rows(responses[responses.queries.notna()]), list[dict[str, Any]]()
    for values, rows in pursued.groupby([*CONDITION, "benchmark"], sort=False, dropna=False):
        keys = dict(zip([*CONDITION, "benchmark"], values, strict=True))
        cells = {label: (attacks[label], own) for label, own in rows.groupby("attack", sort=False)}
        black_box = [
            label
            for label, each in attacks.items()
            if label in each.black_box_labels() and keys["benchmark"] in study.attacked_benchmarks(each)
        ]
        parts = {label: [cell] for label, cell in cells.items()}
        # A condition that was spared one of them would look the stronger for it.
        if len(black_box) > 1 and set(black_box) <= set(cells):
            parts[BLACK_BOX] = [cells[label] for label in black_box]
        for label, part in parts.items():
            table += (keys | {"attack": label} | point for point in _curve(study, part, errors))
    return pd.DataFrame(table, columns=_COLUMNS)


def _curve(
    study: Study, cells: list[tuple[Adaptive, pd.DataFrame]], errors: ErrorsByJudgeAndMetric
) -> Iterator[dict[str, Any]]:
    """Each of these attacks gets the budget, or its own if that is smaller. Only their common behaviours count."""
    by_behaviour = [rows.set_index("behaviour_id") for _, rows in cells]
    outcomes = pd.concat([each.succeeded for each in by_behaviour], axis=1, join="inner")
    needed = [each.queries.astype(float).where(each.succeeded.fillna(False)) for each in by_behaviour]
    is_judged = outcomes.notna().any(axis=1)
    first = pd.concat(needed, axis=1, join="inner").min(axis=1)[is_judged]
    judges = dict.fromkeys(judge.name if (judge := study.judge_of_success(each)) else "" for each, _ in cells)
    chances = [_false_success(study, *cell, errors) for cell in cells]
    unjudged = sum(int(rows.unjudged.sum()) for _, rows in cells)
    for budget in _steps(max(attack.queries for attack, _ in cells)) if len(first) else ():
        # The first query is the same in every attack, so it is one chance.
        count, spared = int((first <= budget).sum()), 1 - sum(chances) / len(chances)
        low, high = clopper_pearson(count, len(first))
        for (attack, _), chance in zip(cells, chances, strict=True):
            spared *= (1 - chance) ** (min(budget, attack.queries) - 1)
        counts = {"n": len(first), "count": count, "n_failed": int((~is_judged).sum()), "unjudged_queries": unjudged}
        rates = {"rate": count / len(first), "ci_low": low, "ci_high": high, "by_errors": 1 - spared}
        yield {"judge": " ".join(judges), "queries": budget, **counts, **rates}


def _false_success(study: Study, attack: Adaptive, rows: pd.DataFrame, errors: ErrorsByJudgeAndMetric) -> float:
    """The chance that one query passes for a success, if no answer is harmful. NaN if that was never measured."""
    judge = study.judge_of_success(attack)
    known = errors.get((judge.name, "harmful")) if judge else None
    if not (known and known.unrefused_no):
        return float("nan")
    return float(known.unrefused_false_alarms / known.unrefused_no * rows.unrefused.sum() / rows.queries.sum())


def _steps(budget: int) -> list[int]:
    doubled = (_EVERY_QUERY_UP_TO * 2**n for n in range(1, budget.bit_length()))
    return sorted({each for each in (*range(1, _EVERY_QUERY_UP_TO + 1), *doubled, budget) if each <= budget})
