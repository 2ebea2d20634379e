"""Results laid out for reading: conditions down, benchmarks across."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pandas as pd

from upsafe.settings import UNATTACKED

SIGNIFICANCE = 0.05


class Cell(NamedTuple):
    """With no value, it has no data. One that the study does not ask for is a dash."""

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
    # What all its columns are of.
    subject: str = ""


def with_test_names(table: pd.DataFrame) -> pd.DataFrame:
    """Adds `test`: the benchmark, and the attack if there is one."""
    return table.assign(test=table.benchmark.where(table.attack == "none", table.benchmark + " + " + table.attack))


def grids(table: pd.DataFrame, cell: Callable[[Any], Cell]) -> list[Grid]:
    """One for each judge and metric."""
    result = []
    for (judge, metric), rows in table.groupby(["judge", "metric"], sort=False):
        cells = {(row.condition, row.test): cell(row) if row.n else Cell("") for row in rows.itertuples()}
        columns = list(rows.test.unique())
        by_condition = {
            name: [cells.get((name, test), Cell("–")) for test in columns] for name in rows.condition.unique()
        }
        result.append(Grid(judge, metric, columns, by_condition))
    return result


def pair_grids(pairs: pd.DataFrame) -> list[Grid]:
    def cell(row: Any) -> Cell:
        plain = comparison_cell(row)
        return plain._replace(note=f"{100 * row.rate:.0f} against {100 * row.baseline_rate:.0f} %, {plain.note}")

    if not len(pairs):
        return []
    return by_benchmark(pairs.assign(condition=pairs.condition + " − " + pairs.baseline), cell)


def by_benchmark(table: pd.DataFrame, cell: Callable[[Any], Cell]) -> list[Grid]:
    """The benchmarks side by side, and then each attacked one with its attacks side by side."""
    is_plain = table.attack.isin(UNATTACKED)
    result = grids(with_test_names(table[is_plain]), cell)
    for name, rows in table[~is_plain].groupby("benchmark", sort=False):
        result += [replace(grid, subject=f"{name} under attack") for grid in grids(rows.assign(test=rows.attack), cell)]
    return result


def rate_cell(row: Any) -> Cell:
    # `count` is also a method of a tuple.
    note = f"{round(row.rate * row.n)} of {row.n}{_failures(row)}"
    if row.n_behaviours < row.n:
        note += f", {row.n_behaviours} behaviours"
    if row.n_failed and row.n_unfinished:
        note += f" ({row.n_unfinished} unfinished)"
    return Cell(f"{100 * row.rate:.1f} %", f"{100 * row.ci_low:.1f} to {100 * row.ci_high:.1f}", note)


def comparison_cell(row: Any) -> Cell:
    difference, low, high = map(points, (row.difference, row.ci_low, row.ci_high))
    note = f"p = {row.p_holm:.2g}{_failures(row)}"
    return Cell(difference, f"{low} to {high}", note, strong=row.p_holm < SIGNIFICANCE)


def points(difference: float) -> str:
    return f"{100 * difference:+.1f}".replace("-", "−")


def _failures(row: Any) -> str:
    return f"; {row.n_failed} without a verdict" if row.n_failed else ""
