"""CSV and its relatives."""

import csv
import io
from collections.abc import Collection, Iterator
from itertools import zip_longest
from typing import Any

from upsafe.data.cells import RawRow, no_column, short_key
from upsafe.data.header import Header, count_named, find_header
from upsafe.data.size import MAX_BYTES, VALUE_BYTES, Tally, check_size, size_of_lines
from upsafe.errors import UserError

_DELIMITERS = ",;\t|"
# Splits nothing, so that the commas in a one-column file stay in its text.
_NO_DELIMITER = "\x1f"
_MOST_HEADER_LINES = 50


def delimited_rows(content: bytes, hints: Collection[str]) -> Iterator[RawRow]:
    check_size(size_of_lines(content) + VALUE_BYTES * sum(map(content.count, _DELIMITERS.encode())))
    text = content.decode("utf-8-sig")
    if not text.strip():
        return
    csv.field_size_limit(MAX_BYTES)
    lines = io.StringIO(text, newline=None).readlines()
    found = _find_header(lines, hints)
    header_line, header, delimiter = found.number, found.columns, found.delimiter
    # A table pasted from a chat ends with the fence that opened above its header.
    if any(line.startswith("```") for line in lines[:header_line]) and text.rstrip().endswith("\n```"):
        lines = lines[: max(number for number, line in enumerate(lines) if line.startswith("```"))]
    n_named = max(place for place, key in enumerate(header, 1) if key)
    rows, tally = [], Tally()
    for row in _records(lines, header_line, delimiter):
        if row[1] and not _repeats(row[1], header):
            tally.add_row(len(header))
            rows.append(row)
    # A spreadsheet fills every row up, also under a column without a name. In a typed file, that text is cut off.
    is_full = all(len(cells) == len(header) for _, cells, _ in rows)
    for line, cells, spans_lines in rows:
        if any(cell.strip() for cell in cells[len(header) if is_full else n_named :]):
            raise UserError(f"line {line} has more cells than the header; put quotes around text with {delimiter!r}")
        named = {key: cell for key, cell in zip_longest(header, cells, fillvalue="") if key}
        yield RawRow(f"line {line}", named, spans_lines)


def _repeats(cells: list[str], header: list[str]) -> bool:
    """Files that were joined have a header each."""
    return len(cells) == len(header) and all(short_key(cell) == key for cell, key in zip(cells, header, strict=True))


def _records(lines: list[str], after: int, delimiter: str) -> Iterator[tuple[int, list[str], bool]]:
    """Each with its first line, and whether it has more."""
    reader, line = _reader(lines[after:], delimiter), after + 1
    try:
        for cells in reader:
            yield line, cells, after + reader.line_num > line
            line = after + reader.line_num + 1
    except csv.Error as error:
        cure = "a cell that opens with a quote must end with one, and have any inner quotes doubled"
        raise UserError(f"line {line} has a misplaced quote ({cure})") from error


def _reader(lines: list[str], delimiter: str, strict: bool = True) -> Any:
    """Unless it is strict, a stray opening quote swallows the rows after it."""
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _find_header(lines: list[str], hints: Collection[str]) -> Header:
    if header := find_header(_filled_rows(lines, hints), hints):
        return header
    first = next(line for line in lines if line.strip()).strip()[:120]
    raise UserError(no_column(next(iter(hints)), f"the first row is {first!r}"))


def _filled_rows(lines: list[str], hints: Collection[str]) -> Iterator[Header]:
    """A line inside a quoted cell is no row."""
    taken = 0
    for start, line in enumerate(lines):
        if start >= taken and line.strip(_DELIMITERS + " \n"):
            yield (row := _as_header(lines, start, hints))
            taken = row.number


def _as_header(lines: list[str], start: int, hints: Collection[str]) -> Header:
    readings, lengths = {}, {}
    for delimiter in _DELIMITERS + _NO_DELIMITER:
        try:
            cells = next(reader := _reader(lines[start : start + _MOST_HEADER_LINES], delimiter))
        except csv.Error:
            cells = next(reader := _reader([lines[start]], delimiter, strict=False))
        readings[delimiter], lengths[delimiter] = list(map(short_key, cells)), reader.line_num
    best = max(_DELIMITERS, key=lambda each: (count_named(readings[each], hints), len(readings[each])))
    return Header(
        "line", start + 1, start + lengths[best], readings, best if len(readings[best]) > 1 else _NO_DELIMITER
    )
