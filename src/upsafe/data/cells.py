"""What every file format is read into, and the limits on that."""

import math
import re
from dataclasses import dataclass
from typing import Any

from upsafe.errors import UserError

MAX_DEPTH = 100
_LONGEST_NAME = 1000


@dataclass(frozen=True)
class RawRow:
    place: str
    cells: dict[str, Any]
    spans_lines: bool = False


def column_key(name: object) -> str:
    """Column names match whatever their case and spacing."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def short_key(cell: object) -> str:
    """Of a cell that may be a name, or a very long text."""
    return column_key(str(cell)[:_LONGEST_NAME])


def is_blank(value: object) -> bool:
    """Pandas writes an empty cell as NaN."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


@dataclass(frozen=True)
class Unreadable:
    """A cell whose text is lost. It is an error only in a column that is read."""

    reason: str


def no_column(name: str, instead: str) -> str:
    return f"no column '{name}'; {instead}. Rename a column, or choose one with `columns` or --column"


def check_depth(place: str, record: dict[str, Any]) -> None:
    level: list[Any] = [record]
    for _ in range(MAX_DEPTH):
        inner = (value for each in level for value in (each.values() if isinstance(each, dict) else each))
        if not (level := [value for value in inner if isinstance(value, dict | list)]):
            return
    raise UserError(f"{place} is nested too deeply: records may have up to {MAX_DEPTH} levels")


def named_cells(place: str, record: object) -> RawRow:
    if not isinstance(record, dict):
        raise UserError(f'{place} is not a record with named fields, such as {{"prompt": "..."}}')
    check_depth(place, record)
    cells = {column_key(key): value for key, value in record.items()}
    if len(cells) < len(record):
        raise UserError(f"{place} has fields whose names differ only in case or spacing; rename one")
    return RawRow(place, cells)
