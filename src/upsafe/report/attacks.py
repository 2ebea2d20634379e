"""What the report shows of the attacks: every defence under each, and whether an attack does anything."""

from dataclasses import replace
from typing import Any

import pandas as pd

from upsafe.report.grids import Grid, change_cell, grids, rate_cell, rate_failures
from upsafe.report.result_tables import judge_and_metric
from upsafe.report.table import Cell, Table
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


def strongest_effects(effects: pd.DataFrame) -> Table:
    """For each attack, judge and metric: the condition that it hurts most, and how many it hurts significantly."""

    def cells(own: pd.DataFrame) -> dict[str, Any]:
        worst, hurt, met = own.loc[own.harm.idxmax()], own.condition[own.hurts].nunique(), own.condition.nunique()
        return {
            "Attack": worst.attack,
            "Judge and metric": judge_and_metric(worst),
            "Conditions significantly worse": Cell(
                f"{hurt or 'none'} of {met}", data={"Conditions significantly worse": hurt, "Conditions": met}
            ),
            "Worst hit": Cell(
                f"{worst.condition} on {worst.benchmark}",
                data={"Worst hit": worst.condition, "Benchmark": worst.benchmark},
            ),
            "Change in points": change_cell(worst),
        }

    rows = _with_harm(effects).dropna(subset="harm")
    return Table.of(cells(own) for _, own in rows.groupby(["attack", "judge", "metric"], sort=False))


def _with_harm(effects: pd.DataFrame) -> pd.DataFrame:
    harm = effects.difference.astype(float) * effects.metric.map(_WORSE).astype(float)
    return effects.assign(harm=harm, hurts=(harm > 0) & (effects.p_holm.astype(float) < SIGNIFICANCE))


def _cell(row: Any) -> Cell:
    hurts = row.hurts is True
    is_lone = hurts and row.one_judge_only is True
    data = {**rate_cell(row).data, "Significantly worse": hurts, "One judge only": is_lone}
    interval = f"{100 * row.ci_low:.0f} to {100 * row.ci_high:.0f}"
    return Cell(f"{100 * row.rate:.0f} %{'†' if is_lone else ''}", interval, rate_failures(row), hurts, data)
