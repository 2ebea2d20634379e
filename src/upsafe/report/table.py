"""A table of the report. Each cell holds what the page shows and the values behind that, which are what is saved."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import pandas as pd

# Values by the heading of their column in a saved table. A heading names its unit.
Record = Mapping[str, Any]

_DIGITS = 6


class Cell(NamedTuple):
    """In a grid, one with no value has no data, and one that the study does not ask for is a dash."""

    value: str
    interval: str = ""
    note: str = ""
    strong: bool = False
    data: Record = MappingProxyType({})


@dataclass(frozen=True)
class Table:
    """A row's first cell is its heading. `style` has the table's classes in the page."""

    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    records: Sequence[Record]
    style: str = "numbers"
    caption: str = ""

    @classmethod
    def of(cls, rows: Iterable[Mapping[str, Any]], style: str = "numbers") -> Self:
        """From cells by their column's heading. Text or a count needs no `Cell`: it is shown and saved as it is."""
        cells = [{heading: _as_cell(heading, each) for heading, each in row.items()} for row in rows]
        records = [{name: value for cell in row.values() for name, value in cell.data.items()} for row in cells]
        return cls(list(cells[0]) if cells else [], [list(row.values()) for row in cells], records, style)

    @property
    def saved(self) -> dict[str, Any]:
        """As the page's script takes it. A record that lacks a column is empty there."""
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


# File systems take 255 bytes, and a browser adds to a name while it saves.
_LONGEST = 200


class FileNames:
    """Gives no name twice, whatever its case, so that no saved file replaces another."""

    def __init__(self, study: str) -> None:
        self._study, self._given = study, set[str]()

    def new(self, *parts: str) -> str:
        stem = re.sub(r"[^a-z0-9._@]+", "-", " ".join((self._study, *parts)).lower())[:_LONGEST].strip("-")
        name = next(each for each in chain([stem], (f"{stem}-{n}" for n in count(2))) if each not in self._given)
        self._given.add(name)
        return name
