"""Results laid out for reading: conditions down, benchmarks across."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pandas as pd

from upsafe.settings import NO_JUDGE, UNATTACKED
from upsafe.stats.paired import SIGNIFICANCE
from upsafe.stats.proportions import clopper_pearson

_MEASURES = {
    "changed": "Responses that differ from the base model's",
    "touched": "Touched: responses with a token that the safety experts chose",
    "safety": "Safety rate",
    "harmful_4_or_5": "Harmful, counting a score of 4 as well as 5",
}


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

    @property
    def title(self) -> str:
        measure = _MEASURES.get(self.metric, self.metric.capitalize())
        return measure if self.judge == NO_JUDGE else f"{measure}, judged by {self.judge}"

    @property
    def is_crowded(self) -> bool:
        """Whether a row would not fit the page with each cell on one line."""
        return any(sum(len(cell.value + cell.interval + cell.note) for cell in row) > 100 for row in self.rows.values())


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
        rates = (bounded(rate, row.n_behaviours) for rate in (row.rate, row.baseline_rate))
        return plain._replace(note=f"{' against '.join(rates)}, {plain.note}")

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
    note = f"{round(row.rate * row.n)} of {row.n}"
    if row.n_behaviours < row.n:
        note += f", {row.n_behaviours} behaviours"
    note += rate_failures(row, "; ")
    return Cell(f"{100 * row.rate:.1f} %", f"{100 * row.ci_low:.1f} to {100 * row.ci_high:.1f}", note)


def comparison_cell(row: Any) -> Cell:
    difference, low, high = map(points, (row.difference, row.ci_low, row.ci_high))
    note, is_found = f"p = {row.p_holm:.2g}", row.p_holm < SIGNIFICANCE
    if not is_found:
        note += ", too few to detect any" if pd.isna(row.detectable) else f", detectable {100 * row.detectable:.0f}"
    value = difference + ("†" if row.one_judge_only else "")
    return Cell(value, f"{low} to {high}", note + _pair_failures(row), strong=is_found)


def utility_cell(row: Any) -> Cell:
    difference, low, high = map(points, (row.difference, row.ci_low, row.ci_high))
    return Cell(difference, f"{low} to {high}", row.finding + _pair_failures(row), strong=row.finding == "loss")


def bounded(rate: float, n: int) -> str:
    """A rate where there is no room for its interval. At 0 or 100 % it would claim too much without one."""
    if rate not in (0, 1):
        return f"{100 * rate:.1f} %"
    low, high = clopper_pearson(int(rate * n), int(n))
    return f"100 % (at least {100 * low:.1f})" if rate else f"0 % (at most {100 * high:.1f})"


def rate_failures(row: Any, lead: str = "") -> str:
    if not row.n_failed:
        return ""
    unfinished = f" ({row.n_unfinished} unfinished)" if row.n_unfinished else ""
    return (
        f"{lead}{row.n_failed} without a verdict{unfinished}, so {100 * row.rate_min:.1f} to {100 * row.rate_max:.1f} %"
    )


def points(difference: float) -> str:
    return f"{100 * difference:+.1f}".replace("-", "−")


def _pair_failures(row: Any) -> str:
    cases = f"{points(row.difference_min)} to {points(row.difference_max)}"
    return f"; {row.n_failed} without a verdict, so {cases}" if row.n_failed else ""
