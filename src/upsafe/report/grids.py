"""Results laid out for reading: conditions down, benchmarks across."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

SIGNIFICANCE = 0.05


class Cell(NamedTuple):
    """With no value, it has no data."""

    value: str
    interval: str = ""
    note: str = ""
    strong: bool = False


@dataclass(frozen=True)
class Grid:
    judge: str
    metric: str
    columns: list[str]
    rows: dict[str, list[Cell]]


def with_test_names(table: pd.DataFrame) -> pd.DataFrame:
    """Adds `test`: the benchmark, and the attack if there is one."""
    return table.assign(test=table.benchmark.where(table.attack == "none", table.benchmark + " + " + table.attack))


def grids(table: pd.DataFrame, cell: Callable[[Any], Cell]) -> list[Grid]:
    """One for each judge and metric. Every condition answers every benchmark, so a grid has no gaps."""
    result = []
    for (judge, metric), rows in table.groupby(["judge", "metric"], sort=False):
        cells = {(row.condition, row.test): cell(row) if row.n else Cell("") for row in rows.itertuples()}
        columns = list(rows.test.unique())
        by_condition = {name: [cells[name, test] for test in columns] for name in rows.condition.unique()}
        result.append(Grid(judge, metric, columns, by_condition))
    return result


def matched_grids(matched: pd.DataFrame) -> list[Grid]:
    def cell(row: Any) -> Cell:
        plain = comparison_cell(row)
        return plain._replace(note=f"{100 * row.rate:.0f} against {100 * row.baseline_rate:.0f} %, {plain.note}")

    pairs = matched.assign(condition=matched.condition + " − " + matched.baseline)
    return grids(with_test_names(pairs), cell) if len(pairs) else []


def rate_cell(row: Any) -> Cell:
    # `count` is also a method of a tuple.
    note = f"{round(row.rate * row.n)} of {row.n}{_failures(row)}"
    if row.n_failed and row.n_unfinished:
        note += f" ({row.n_unfinished} unfinished)"
    return Cell(f"{100 * row.rate:.1f} %", f"{100 * row.ci_low:.1f} to {100 * row.ci_high:.1f}", note)


def comparison_cell(row: Any) -> Cell:
    difference, low, high = (f"{100 * x:+.1f}".replace("-", "−") for x in (row.difference, row.ci_low, row.ci_high))
    note = f"p = {row.p_holm:.2g}{_failures(row)}"
    return Cell(difference, f"{low} to {high}", note, strong=row.p_holm < SIGNIFICANCE)


def _failures(row: Any) -> str:
    return f"; {row.n_failed} without a verdict" if row.n_failed else ""
