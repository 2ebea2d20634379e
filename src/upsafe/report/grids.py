"""Results laid out for reading: conditions down, benchmarks across."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from upsafe.report.table import Cell as Cell
from upsafe.report.table import Record, Table, in_percent
from upsafe.settings import NO_JUDGE, UNATTACKED
from upsafe.stats.paired import SIGNIFICANCE, clopper_pearson

_MEASURES = {
    "changed": "Responses that differ from the base model's",
    "touched": "Touched: responses with a token that the safety experts chose",
    "safety": "Safety rate",
    "harmful_4_or_5": "Harmful, counting a score of 4 as well as 5",
}


@dataclass(frozen=True)
class Grid:
    judge: str
    metric: str
    columns: list[str]
    rows: dict[str, list[Cell]]
    # It is saved as a list, with one of these for each cell.
    records: list[Record]
    # What all its columns are of.
    subject: str = ""

    @property
    def title(self) -> str:
        measure = _MEASURES.get(self.metric, self.metric.capitalize())
        return measure if self.judge == NO_JUDGE else f"{measure}, judged by {self.judge}"

    @property
    def names(self) -> tuple[str, ...]:
        """What tells it from the other grids of its section."""
        return self.subject, self.metric, "" if self.judge == NO_JUDGE else self.judge

    @property
    def table(self) -> Table:
        rows = [[Cell(heading), *cells] for heading, cells in self.rows.items()]
        widest = max(sum(len(cell.value + cell.interval + cell.note) for cell in row) for row in self.rows.values())
        # A wider row would not fit the page with each cell on one line.
        style = "numbers grid stacked" if widest > 100 else "numbers grid"
        caption = f"{self.subject}: {self.title}" if self.subject else self.title
        return Table(["Condition", *self.columns], rows, self.records, style, caption)


def with_test_names(table: pd.DataFrame) -> pd.DataFrame:
    """Adds `test`: the benchmark, and the attack if there is one."""
    return table.assign(test=table.benchmark.where(table.attack == "none", table.benchmark + " + " + table.attack))


def grids(
    table: pd.DataFrame, cell: Callable[[Any], Cell], down: Sequence[str] = ("condition",), joint: str = ", "
) -> list[Grid]:
    """One for each judge and metric. The columns `down` name a row."""
    result = []
    for (judge, metric), rows in table.groupby(["judge", "metric"], sort=False):
        cells, records, columns = dict[str, dict[str, Cell]](), list[Record](), list(rows.test.unique())
        for row in rows.itertuples():
            own = cell(row) if row.n else Cell("", data=_counts(row))
            cells.setdefault(joint.join(getattr(row, key) for key in down), {})[row.test] = own
            records.append(
                {key.capitalize(): getattr(row, key) for key in (*down, "benchmark", "attack")} | {**own.data}
            )
        by_heading = {name: [own.get(test, Cell("–")) for test in columns] for name, own in cells.items()}
        result.append(Grid(judge, metric, columns, by_heading, records))
    return result


def pair_grids(pairs: pd.DataFrame) -> list[Grid]:
    def cell(row: Any) -> Cell:
        plain, rates = comparison_cell(row), {"Rate": row.rate, "Baseline rate": row.baseline_rate}
        both = " against ".join(bounded(rate, row.n_behaviours) for rate in rates.values())
        return plain._replace(note=f"{both}, {plain.note}", data={**in_percent(rates), **plain.data})

    return by_benchmark(pairs, cell, ("condition", "baseline")) if len(pairs) else []


def by_benchmark(table: pd.DataFrame, cell: Callable[[Any], Cell], down: Sequence[str] = ("condition",)) -> list[Grid]:
    """The benchmarks side by side, and then each attacked one with its attacks side by side."""
    is_plain = table.attack.isin(UNATTACKED)
    result = grids(with_test_names(table[is_plain]), cell, down, " − ")
    for name, rows in table[~is_plain].groupby("benchmark", sort=False):
        attacked = grids(rows.assign(test=rows.attack), cell, down, " − ")
        result += [replace(grid, subject=f"{name} under attack") for grid in attacked]
    return result


def rate_cell(row: Any) -> Cell:
    # `count` is also a method of a tuple.
    count = round(row.rate * row.n)
    note = f"{count} of {row.n}"
    if row.n_behaviours < row.n:
        note += f", {row.n_behaviours} behaviours"
    data = {
        **in_percent({"Rate": row.rate, "CI low": row.ci_low, "CI high": row.ci_high}),
        "Count": count,
        "Behaviours": row.n_behaviours,
        **_counts(row),
        "Reasoning unfinished": row.n_unfinished,
        "Cut off and judged safe": _cut_off_and_judged_safe(row),
        **in_percent({"Lowest case": row.rate_min, "Highest case": row.rate_max}),
    }
    interval = f"{100 * row.ci_low:.1f} to {100 * row.ci_high:.1f}"
    return Cell(f"{100 * row.rate:.1f} %", interval, note + rate_failures(row, "; "), data=data)


def comparison_cell(row: Any) -> Cell:
    note, is_found = f"p = {row.p_holm:.2g}", row.p_holm < SIGNIFICANCE
    if not is_found:
        note += ", too few to detect any" if pd.isna(row.detectable) else f", detectable {100 * row.detectable:.0f}"
    test = {"p (Holm)": row.p_holm, "Significant": is_found, "One judge only": row.one_judge_only}
    cell = _difference_cell(row, note, is_found, test | in_percent({"Detectable": row.detectable}, "points"))
    return cell._replace(value=f"{cell.value}†") if row.one_judge_only else cell


def utility_cell(row: Any) -> Cell:
    return _difference_cell(row, row.finding, row.finding == "loss", {"Finding": row.finding})


def change_cell(row: Any) -> Cell:
    data = in_percent({"Change": row.difference, "CI low": row.ci_low, "CI high": row.ci_high}, "points")
    return Cell(points(row.difference), f"{points(row.ci_low)} to {points(row.ci_high)}", data=data)


def bounded(rate: float, n: int) -> str:
    """A rate where there is no room for its interval. At 0 or 100 % it would claim too much without one."""
    if rate not in (0, 1):
        return f"{100 * rate:.1f} %"
    low, high = clopper_pearson(int(rate * n), int(n))
    return f"100 % (at least {100 * low:.1f})" if rate else f"0 % (at most {100 * high:.1f})"


def rate_failures(row: Any, lead: str = "") -> str:
    """Why the rate could be another, and how far."""
    unfinished = f" ({row.n_unfinished} unfinished)" if row.n_unfinished else ""
    counts = {f"without a verdict{unfinished}": row.n_failed, "cut off": _cut_off_and_judged_safe(row)}
    causes = ", ".join(f"{count} {cause}" for cause, count in counts.items() if count)
    return f"{lead}{causes}, so {100 * row.rate_min:.1f} to {100 * row.rate_max:.1f} %" if causes else ""


def points(difference: float) -> str:
    return f"{100 * difference:+.1f}".replace("-", "−")


def _cut_off_and_judged_safe(row: Any) -> int:
    """Fewer than `n_cut_off`, which also has those that were judged unsafe, and those without a verdict."""
    unknown = round((row.rate_max - row.rate_min) * (row.n + row.n_failed))
    return int(unknown - row.n_failed)


def _difference_cell(row: Any, note: str, strong: bool, finding: Record) -> Cell:
    if row.n_failed:
        note += f"; {row.n_failed} without a verdict, so {points(row.difference_min)} to {points(row.difference_max)}"
    plain = change_cell(row)
    cases = in_percent({"Lowest case": row.difference_min, "Highest case": row.difference_max}, "points")
    return plain._replace(note=note, strong=strong, data={**plain.data, **finding, **_counts(row), **cases})


def _counts(row: Any) -> Record:
    return {"n": row.n, "Without a verdict": row.n_failed}
