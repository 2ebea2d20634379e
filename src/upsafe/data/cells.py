"""What every file format is read into, the limits on its size, and how cells are compared."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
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


MAX_BYTES = 2**30

# About what Python needs for each, besides any text.
ROW_BYTES, GROUP_BYTES, LINE_BYTES, VALUE_BYTES = 512, 96, 64, 32


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise UserError(f"holds more than {MAX_BYTES >> 20} MiB once unpacked; split it or take a sample")


def size_of_lines(content: bytes) -> int:
    return LINE_BYTES * max(content.count(b"\n"), content.count(b"\r"))


class Tally:
    """A size that is checked as it grows."""

    def __init__(self) -> None:
        self._size = 0

    def add(self, size: int) -> None:
        self._size += size
        check_size(self._size)

    def add_row(self, cells: int) -> None:
        self.add(ROW_BYTES + VALUE_BYTES * cells)


TRUTH_VALUES = dict.fromkeys(("1", "true", "yes", "y"), True) | dict.fromkeys(("0", "false", "no", "n"), False)

# What spreadsheets and numpy put after a whole number: 12.0, 1,00, 1.000e+00. In 1,000 it is no fraction.
_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9]\d*))(?:(?!,000$)[.,]0+)?(?:e[+-]?0+)?")

# With a zero in front, as in 007, it is a code.
_NUMBER = re.compile(r"[-+]?(?:0|[1-9]\d*|(?=\.))(?:\.\d+)?(?<=\d)(?:e[-+]?\d{1,3})?")


def plain_value(text: str) -> str:
    whole = _WHOLE_NUMBER.fullmatch(text := _folded(text))
    return whole[1] if whole else text


def number_in(text: str) -> Decimal | None:
    return Decimal(text) if _NUMBER.fullmatch(text := _folded(text)) else None


class Wanted:
    """The values of one column in `where`. Text must be spelt alike; a number or a boolean has no spelling."""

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
