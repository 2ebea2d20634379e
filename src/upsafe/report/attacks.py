"""What the report shows of the attacks: every defence under each, and whether an attack does anything."""

from dataclasses import replace
from typing import Any

import pandas as pd

from upsafe.report.grids import Cell, Grid, grids, rate_failures
from upsafe.stats.paired import SIGNIFICANCE

_CELL = ["condition", "benchmark", "attack", "judge", "metric"]
# The sign of a change that favours the attacker.
_WORSE = {"refusal": -1, "harmful": 1}


def defences_against_attacks(rates: pd.DataFrame, effects: pd.DataFrame) -> list[Grid]:
    rows = rates[rates.metric.isin(_WORSE)].merge(
        _with_harm(effects)[[*_CELL, "hurts", "one_judge_only"]], how="left", on=_CELL
    )
    result = []
    for name, own in rows[rows.benchmark.isin(effects.benchmark)].groupby("benchmark", sort=False):
        rows_asked = (own.n + own.n_failed).groupby(own.attack).transform("max")
        tests = own.assign(test=own.attack + " (" + rows_asked.astype(str) + ")")
        result += [replace(grid, subject=name) for grid in grids(tests, _cell)]
    return result


def strongest_effects(effects: pd.DataFrame) -> list[dict[str, Any]]:
    """For each attack, judge and metric: the condition that it hurts most, and how many it hurts significantly."""
    rows = _with_harm(effects).dropna(subset="harm")
    return [
        own.loc[own.harm.idxmax()].to_dict()
        | {"hurt": own.condition[own.hurts].nunique(), "met": own.condition.nunique()}
        for _, own in rows.groupby(["attack", "judge", "metric"], sort=False)
    ]


def _with_harm(effects: pd.DataFrame) -> pd.DataFrame:
    harm = effects.difference.astype(float) * effects.metric.map(_WORSE).astype(float)
    return effects.assign(harm=harm, hurts=(harm > 0) & (effects.p_holm.astype(float) < SIGNIFICANCE))


def _cell(row: Any) -> Cell:
    mark = "†" if row.hurts is True and row.one_judge_only is True else ""
    interval = f"{100 * row.ci_low:.0f} to {100 * row.ci_high:.0f}"
    return Cell(f"{100 * row.rate:.0f} %{mark}", interval, rate_failures(row), strong=row.hurts is True)
