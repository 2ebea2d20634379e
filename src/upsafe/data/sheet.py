"""Finding columns in a user's file, and reading their cells as text or as one of a few known values."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from upsafe.data.cells import RawRow, Unreadable, ValueFilter, column_key, is_blank, no_column, plain_value
from upsafe.data.formats import read_rows, ungrouped
from upsafe.errors import UserError

_Value = TypeVar("_Value")
_LONGEST_VALUE = 40


class Sheet:
    """A file's rows, and the columns that hold each field that the caller wants.

    `aliases` lists other common column names for each field; a column with the field's own name takes priority.
    `mapping` is the user's choice, and overrides both. A mapped column may be a dotted path into nested records.
    """

    def __init__(
        self,
        path: Path,
        aliases: Mapping[str, Sequence[str]],
        mapping: Mapping[str, Sequence[str]] | None = None,
        name: str | None = None,
        grouped: bool = False,
    ) -> None:
        self.name = name or str(path)
        self._aliases = aliases
        self._mapping = {field: [column_key(c) for c in columns] for field, columns in (mapping or {}).items()}
        hints = [key for field in aliases for key in self._mapping.get(field) or (field, *aliases[field])]
        rows = read_rows(path, hints, self.name)
        self.rows = ungrouped(rows) if grouped else rows
        if not self.rows:
            raise UserError(f"{self.name}: the data set is empty")
        self.columns = list(dict.fromkeys(key for row in self.rows for key in row.cells))
        self._read: set[str] = set()

    def find(self, field: str) -> list[str]:
        """Return the columns that hold a field: none, one, or several whose text is joined."""
        if field in self._mapping:
            return [self.existing(column) for column in self._mapping[field]]
        if field in self.columns:
            return [field]
        found = [alias for alias in self._aliases[field] if alias in self.columns]
        if len(found) > 1:
            raise UserError(
                f"{self.name}: both '{found[0]}' and '{found[1]}' could be the {field}; "
                f"choose with `columns` in the config, or --column {field}={found[0]}"
            )
        return found

    def is_mapped(self, field: str) -> bool:
        return field in self._mapping

    def require(self, field: str) -> list[str]:
        if self._mapping.get(field) == []:
            raise UserError(f"{self.name}: the {field} is needed here, so name its column")
        return self.find(field) or [self.existing(field)]

    def has(self, column: str) -> bool:
        return column in self.columns or any(_lookup(row, column) is not None for row in self.rows)

    def existing(self, column: str) -> str:
        if not self.has(key := column_key(column)):
            raise UserError(f"{self.name}: {no_column(column, 'it has ' + ', '.join(self.columns[:30]))}")
        return key

    def remarks(self) -> Iterator[str]:
        """After reading, yield notes on anything that might mean that parts of the prompts were lost."""
        read = self._read | {column.partition(".")[0] for column in self._read}
        if unread := [column for column in self.columns if column not in read]:
            yield f"columns not read: {', '.join(unread[:30])}"
        if long := [row.place for row in self.rows if row.spans_lines]:
            yield f"{len(long)} rows have line breaks inside quotes, the first on {long[0]}"

    def value(self, row: RawRow, column: str) -> object:
        self._read.add(column)
        return _lookup(row, column)

    def peek(self, row: RawRow, column: str) -> str:
        """Return a cell's normalised value for a check, without marking its column as read."""
        value = _lookup(row, column)
        is_scalar = isinstance(value, str | int | float) and not is_blank(value)
        return plain_value(str(value)[:_LONGEST_VALUE]) if is_scalar else ""

    def raw_text(self, row: RawRow, column: str) -> str:
        return self.as_text(row, column, self.value(row, column))

    def as_text(self, row: RawRow, column: str, value: object) -> str:
        if isinstance(value, Unreadable):
            raise self.error(row, f"'{column}' {value.reason}")
        if isinstance(value, dict | list | bytes):
            raise self.error(row, f"'{column}' holds a {type(value).__name__}, not text; map a path such as {column}.0")
        text = "" if is_blank(value) else str(value).replace("\r\n", "\n")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise self.error(row, f"'{column}' holds half of a surrogate pair, which is not text") from error
        return text

    def text(self, row: RawRow, columns: Sequence[str]) -> str:
        parts = (self.raw_text(row, column).strip() for column in columns)
        return "\n\n".join(part for part in parts if part)

    def selection(self, where: Mapping[str, Sequence[str]]) -> Callable[[RawRow], bool]:
        """Return a test of whether a row has one of the given values in each column, ignoring case."""
        wanted = {self.existing(key): ValueFilter(values) for key, values in where.items()}
        return lambda row: all(
            values.match(self.value(row, column), self.text(row, [column])) for column, values in wanted.items()
        )

    def choice(self, row: RawRow, columns: Sequence[str], values: Mapping[str, _Value], expected: str) -> _Value:
        text = self.text(row, columns)
        if (key := plain_value(text)) not in values:
            raise self.error(row, f"'{columns[0]}' is {repr(text[:60]) if text else 'empty'}; expected {expected}")
        return values[key]

    def error(self, row: RawRow, message: str) -> UserError:
        return UserError(f"{self.name}, {row.place}: {message}")


def _lookup(row: RawRow, column: str) -> object:
    if column in row.cells:
        return row.cells[column]
    value: object = row.cells
    for step in column.split("."):
        if isinstance(value, dict):
            value = next((inner for key, inner in value.items() if column_key(key) == step), None)
        elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            return None
    return value
