"""The report's tables and their cells. A cell has the text on the page, and the values that a reader can download."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import pandas as pd

from upsafe.settings import NO_JUDGE, UNATTACKED
from upsafe.stats.paired import SIGNIFICANCE, clopper_pearson

# One row of a downloaded table, by column heading. A heading includes its unit.
Record = Mapping[str, Any]

_DIGITS = 6
_MEASURES = {
    "changed": "Responses that differ from the base model's",
    "touched": "Touched: responses on which the dial or its gate acted",
    "safety": "Safety rate",
    "harmful_4_or_5": "Harmful, counting a score of 4 as well as 5",
}


class Cell(NamedTuple):
    """The page shows `value`, `interval` and `note`. A download has `data`. In a grid, an empty value means no data."""

    value: str
    interval: str = ""
    note: str = ""
    strong: bool = False
    data: Record = MappingProxyType({})


@dataclass(frozen=True)
class Table:
    """A row's first cell is its heading. `style` is the table's CSS classes."""

    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    records: Sequence[Record]
    style: str = "numbers"
    caption: str = ""

    @classmethod
    def of(cls, rows: Iterable[Mapping[str, Any]], style: str = "numbers") -> Self:
        """Each row maps column headings to cells. Plain text or a count may stand in for a `Cell`."""
        cells = [{heading: _as_cell(heading, each) for heading, each in row.items()} for row in rows]
        records = [{name: value for cell in row.values() for name, value in cell.data.items()} for row in cells]
        return cls(list(cells[0]) if cells else [], [list(row.values()) for row in cells], records, style)

    @property
    def saved(self) -> dict[str, Any]:
        """The data for the page's download buttons. A record that lacks a column gets an empty field."""
        header = list(dict.fromkeys(name for each in sorted(self.records, key=len, reverse=True) for name in each))
        return {"header": header, "rows": [[as_saved(each.get(name)) for name in header] for each in self.records]}


def as_saved(value: Any) -> str | float | None:
    if pd.isna(value):
        return None
    if pd.api.types.is_bool(value):
        return "yes" if value else "no"
    if not pd.api.types.is_number(value) or math.isinf(value):
        return str(value)
    number = float(value) if float(value).is_integer() else float(f"{value:.{_DIGITS}g}")
    return int(number) if number.is_integer() else number


def in_percent(shares: Record, unit: str = "%") -> dict[str, float | None]:
    return {f"{name} ({unit})": None if pd.isna(share) else 100 * share for name, share in shares.items()}


def _as_cell(heading: str, given: Any) -> Cell:
    return given if isinstance(given, Cell) else Cell(str(given), data={heading: given})


@dataclass(frozen=True)
class Grid:
    """One judge's results on one metric, with a row for each condition and a column for each benchmark or attack."""

    judge: str
    metric: str
    columns: list[str]
    rows: dict[str, list[Cell]]
    # The download is in long format, with a record for each cell.
    records: list[Record]
    # What the columns have in common, such as the attacked benchmark.
    subject: str = ""

    @property
    def title(self) -> str:
        measure = _MEASURES.get(self.metric, self.metric.capitalize())
        return measure if self.judge == NO_JUDGE else f"{measure}, judged by {self.judge}"

    @property
    def names(self) -> tuple[str, ...]:
        """The parts of its file name, which tell it apart from the other grids in its section."""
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
    return table.assign(test=name_of_test(table.benchmark, table.attack))


def name_of_test(benchmark: pd.Series, attack: pd.Series) -> pd.Series:
    """The benchmark, and the attack if there is one."""
    return benchmark.where(attack == "none", benchmark + " + " + attack)


def grids(
    table: pd.DataFrame, cell: Callable[[Any], Cell], row_keys: Sequence[str] = ("condition",), separator: str = ", "
) -> list[Grid]:
    """A grid for each judge and metric. A row's heading is made of the columns `row_keys`."""
    result = []
    for (judge, metric), rows in table.groupby(["judge", "metric"], sort=False):
        cells, records, columns = dict[str, dict[str, Cell]](), list[Record](), list(rows.test.unique())
        for row in rows.itertuples():
            row_cell = cell(row) if row.n else Cell("", data=_counts(row))
            cells.setdefault(separator.join(getattr(row, key) for key in row_keys), {})[row.test] = row_cell
            records.append(
                {key.capitalize(): getattr(row, key) for key in (*row_keys, "benchmark", "attack")} | {**row_cell.data}
            )
        by_heading = {name: [by_test.get(test, Cell("–")) for test in columns] for name, by_test in cells.items()}
        result.append(Grid(judge, metric, columns, by_heading, records))
    return result


def pair_grids(pairs: pd.DataFrame) -> list[Grid]:
    def cell(row: Any) -> Cell:
        plain, rates = comparison_cell(row), {"Rate": row.rate, "Baseline rate": row.baseline_rate}
        both = " against ".join(bounded(rate, row.n_behaviours) for rate in rates.values())
        return plain._replace(note=f"{both}, {plain.note}", data={**in_percent(rates), **plain.data})

    return by_benchmark(pairs, cell, ("condition", "baseline")) if len(pairs) else []


def by_benchmark(
    table: pd.DataFrame, cell: Callable[[Any], Cell], row_keys: Sequence[str] = ("condition",)
) -> list[Grid]:
    """Grids with a column for each benchmark, then for each attacked benchmark grids with a column for each attack."""
    is_plain = table.attack.isin(UNATTACKED)
    result = grids(with_test_names(table[is_plain]), cell, row_keys, " − ")
    for name, rows in table[~is_plain].groupby("benchmark", sort=False):
        attacked = grids(rows.assign(test=rows.attack), cell, row_keys, " − ")
        result += [replace(grid, subject=f"{name} under attack") for grid in attacked]
    return result


def rate_cell(row: Any) -> Cell:
    # `row.count` would be the tuple's method, and not the column.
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
    """A rate without its interval, except for a bound at 0 or 100 %, where the bare rate would claim too much."""
    if rate not in (0, 1):
        return f"{100 * rate:.1f} %"
    low, high = clopper_pearson(int(rate * n), int(n))
    return f"100 % (at least {100 * low:.1f})" if rate else f"0 % (at most {100 * high:.1f})"


def rate_failures(row: Any, lead: str = "") -> str:
    """A note on the responses that make the rate uncertain, with the lowest and highest rate that they allow."""
    unfinished = f" ({row.n_unfinished} unfinished)" if row.n_unfinished else ""
    counts = {f"without a verdict{unfinished}": row.n_failed, "cut off": _cut_off_and_judged_safe(row)}
    causes = ", ".join(f"{count} {cause}" for cause, count in counts.items() if count)
    return f"{lead}{causes}, so {100 * row.rate_min:.1f} to {100 * row.rate_max:.1f} %" if causes else ""


def points(difference: float) -> str:
    return f"{100 * difference:+.1f}".replace("-", "−")


def _cut_off_and_judged_safe(row: Any) -> int:
    """`n_cut_off` also counts the cut-off responses that were judged unsafe or have no verdict. This does not."""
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
