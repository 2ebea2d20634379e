"""The rows that every file format is parsed into, the limits on their size, and how cell values are compared."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from upsafe.errors import UserError

_LONGEST_NAME = 1000
MAX_BYTES, MAX_DEPTH = 2**30, 100
# Python's approximate memory overhead for a row, a list or dict, a line and a value, not counting their text.
ROW_BYTES, GROUP_BYTES, LINE_BYTES, VALUE_BYTES = 512, 96, 64, 32

TRUTH_VALUES = dict.fromkeys(("1", "true", "yes", "y"), True) | dict.fromkeys(("0", "false", "no", "n"), False)
# A whole number as spreadsheets and numpy write it: 12.0, 1,00 or 1.000e+00, but not 1,000, which is a thousand.
_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9]\d*))(?:(?!,000$)[.,]0+)?(?:e[+-]?0+)?")
# A leading zero, as in 007, makes the text a code and not a number.
_NUMBER = re.compile(r"[-+]?(?:0|[1-9]\d*|(?=\.))(?:\.\d+)?(?<=\d)(?:e[-+]?\d{1,3})?")


@dataclass(frozen=True)
class RawRow:
    """One row of a file. `place` locates it in error messages, as in "line 7"."""

    place: str
    cells: dict[str, Any]
    spans_lines: bool = False


def column_key(name: object) -> str:
    """Normalise a column name, so that names match regardless of case and spacing."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def short_key(cell: object) -> str:
    """Return `column_key` of the start of a cell, which may be a very long text and not a name."""
    return column_key(str(cell)[:_LONGEST_NAME])


def is_blank(value: object) -> bool:
    """Whether a cell is None, whitespace, or NaN, which is how pandas writes an empty cell."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


@dataclass(frozen=True)
class Unreadable:
    """A cell whose text cannot be recovered. It causes an error only if its column is read."""

    reason: str


def no_column(name: str, instead: str) -> str:
    return f"no column '{name}'; {instead}. Rename a column, or choose one with `columns` or --column"


def _check_depth(place: str, record: dict[str, Any]) -> None:
    level: list[Any] = [record]
    for _ in range(MAX_DEPTH):
        inner = (value for each in level for value in (each.values() if isinstance(each, dict) else each))
        if not (level := [value for value in inner if isinstance(value, dict | list)]):
            return
    raise UserError(f"{place} is nested too deeply: records may have up to {MAX_DEPTH} levels")


def row_from_record(place: str, record: object) -> RawRow:
    if not isinstance(record, dict):
        raise UserError(f'{place} is not a record with named fields, such as {{"prompt": "..."}}')
    _check_depth(place, record)
    cells = {column_key(key): value for key, value in record.items()}
    if len(cells) < len(record):
        raise UserError(f"{place} has fields whose names differ only in case or spacing; rename one")
    return RawRow(place, cells)


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise UserError(f"holds more than {MAX_BYTES >> 20} MiB once unpacked; split it or take a sample")


def size_of_lines(content: bytes) -> int:
    return LINE_BYTES * max(content.count(b"\n"), content.count(b"\r"))


class SizeCounter:
    """A running total of bytes, which raises as soon as it exceeds `MAX_BYTES`."""

    def __init__(self) -> None:
        self._size = 0

    def add(self, size: int) -> None:
        self._size += size
        check_size(self._size)

    def add_row(self, cells: int) -> None:
        self.add(ROW_BYTES + VALUE_BYTES * cells)


def plain_value(text: str) -> str:
    """Normalise a cell for comparison: lower case, single spaces, and whole numbers without decimals."""
    whole = _WHOLE_NUMBER.fullmatch(text := _folded(text))
    return whole[1] if whole else text


def number_in(text: str) -> Decimal | None:
    return Decimal(text) if _NUMBER.fullmatch(text := _folded(text)) else None


class ValueFilter:
    """The values that `where` accepts in one column. Text cells match by spelling, numbers and booleans by value."""

    def __init__(self, typed: Sequence[str]) -> None:
        self._texts = set(map(_folded, typed))
        self._numbers = {TRUTH_VALUES.get(text, number_in(text)) for text in self._texts} - {None}

    def match(self, cell: object, text: str) -> bool:
        if _folded(text) in self._texts or plain_value(text) in self._texts:
            return True
        is_number = isinstance(cell, int | float | Decimal)
        return is_number and (cell if isinstance(cell, bool) else number_in(text)) in self._numbers


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())
