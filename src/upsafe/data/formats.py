"""Turning a file into numbered rows of named cells. Every reader of users' data goes through here."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from upsafe.errors import UserError

MAX_BYTES = 2**30
_HEADER_SEARCH_ROWS = 50
_DELIMITERS = ",;\t|"
# Splits nothing, so that the commas in a one-column file stay in its text.
_NO_DELIMITER = "\x1f"
_PLAIN_NAME = re.compile(r"[^\W_]*(_[^\W_]+)?")


@dataclass(frozen=True)
class RawRow:
    place: str
    cells: dict[str, Any]


def column_key(name: object) -> str:
    """Column names match whatever their case and spacing."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def read_rows(path: Path, header_hints: Collection[str], name: str | None = None) -> list[RawRow]:
    """The file's non-empty rows. `name` gives the format and appears in errors, where the path is a cached copy's.

    In delimited text, the header is the first row with a column named in `header_hints`.
    """
    name = name or str(path)
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    # A pipe has no suffix.
    parse = _PARSERS.get(suffix or ".csv")
    if parse is None:
        raise UserError(f"{name}: cannot read {suffix} files; save it as one of {', '.join(_PARSERS)}")
    try:
        with (gzip.open if name.lower().endswith(".gz") else open)(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
        _check_size(len(content))
        return [row for row in parse(content, header_hints) if not all(map(is_blank, row.cells.values()))]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{name}: line {line} is not UTF-8 text; save the file as UTF-8") from error
    except RecursionError as error:
        raise UserError(f"{name}: nested too deeply to be a list of records") from error
    except (UserError, OSError, EOFError, ValueError, zlib.error, pa.ArrowException) as error:
        raise UserError(f"{name}: {getattr(error, 'strerror', None) or error}") from error


def ungrouped(rows: list[RawRow]) -> list[RawRow]:
    """A JSON object whose every key holds a list of records is read as one row. This gives the records."""
    if len(rows) != 1 or not all(isinstance(group, list) for group in rows[0].cells.values()):
        return rows
    groups = rows[0].cells.items()
    return [
        _named_cells(f"record {n} of '{key}'", record) for key, group in groups for n, record in enumerate(group, 1)
    ]


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise UserError(f"holds more than {MAX_BYTES >> 20} MiB; split it or take a sample")


def _delimited(content: bytes, hints: Collection[str]) -> Iterator[RawRow]:
    text = content.decode("utf-8-sig")
    if not text.strip():
        return
    csv.field_size_limit(MAX_BYTES)
    lines = io.StringIO(text, newline=None).readlines()
    header_line, delimiter, header = _find_header(lines, hints)
    # A table pasted from a chat ends with the fence that opened above its header.
    if any(line.startswith("```") for line in lines[:header_line]) and text.rstrip().endswith("\n```"):
        lines = lines[: max(number for number, line in enumerate(lines) if line.startswith("```"))]
    repeated = [key for key in header if key in hints and header.count(key) > 1]
    if repeated:
        raise UserError(f"line {header_line}: two columns are named '{repeated[0]}'; rename one")
    # Strict, or a stray opening quote would swallow the rows after it.
    reader = csv.reader(lines[header_line:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = header_line + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise UserError(
                    f"line {line} has more cells than the header; put quotes around text with {delimiter!r}"
                )
            if [column_key(cell) for cell in cells] != header:
                padded = cells + [""] * len(header)
                yield RawRow(f"line {line}", {key: cell for key, cell in zip(header, padded, strict=False) if key})
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        cure = "a cell that opens with a quote must end with one, and have any inner quotes doubled"
        raise UserError(f"line {line} has a misplaced quote ({cure})") from error


class _Header(NamedTuple):
    line: int
    delimiter: str
    columns: list[str]


def _find_header(lines: list[str], hints: Collection[str]) -> _Header:
    """The first line that names a wanted column. Titles and notes above it are passed over."""
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip(_DELIMITERS + " \n"))
    readings = [_as_header(number, line, hints) for number, line in islice(filled, _HEADER_SEARCH_ROWS)]
    for header, following in pairwise([*readings, None]):
        if header and not (following and _is_title(header, following, hints)):
            return header
    first = next(line for line in lines if line.strip()).strip()[:120]
    raise UserError(f"no column '{next(iter(hints))}'; the first row is {first!r}")


def _is_title(line: _Header, following: _Header, hints: Collection[str]) -> bool:
    """A one-word title such as "Prompts" looks like a header, and so does a prompt such as "Answer, briefly, why"."""
    if sum(map(bool, line.columns)) > 1:
        return False
    if len(set(following.columns) & set(hints)) > 1 or all(map(_PLAIN_NAME.fullmatch, following.columns)):
        return True
    if next(iter(hints)) in line.columns:
        return False
    raise UserError(f"line {line.line} or {following.line} could be the header; delete a title, or quote a prompt")


def _as_header(number: int, line: str, hints: Collection[str]) -> _Header | None:
    def read(delimiter: str) -> _Header:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        return _Header(number, delimiter if len(cells) > 1 else _NO_DELIMITER, [column_key(cell) for cell in cells])

    best = max(map(read, _DELIMITERS), key=lambda header: (len(set(header.columns) & set(hints)), len(header.columns)))
    return best if set(best.columns) & set(hints) else None


def _json(content: bytes, hints: Collection[str]) -> Iterator[RawRow]:
    text = content.decode("utf-8-sig")
    if not text.strip():
        return
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        # JSON Lines is often saved as .json.
        if error.msg != "Extra data":
            raise UserError(f"line {error.lineno} is not valid JSON ({error.msg})") from error
        yield from _json_lines(content, hints)
        return
    if isinstance(document, dict):
        lists = [value for value in document.values() if isinstance(value, list)]
        is_wrapper = len(lists) == 1 and not any(column_key(key) in hints for key in document)
        document = lists[0] if is_wrapper else [document]
    if not isinstance(document, list):
        raise UserError("expected a list of records")
    for number, record in enumerate(document, 1):
        yield _named_cells(f"record {number}", record)


def _json_lines(content: bytes, hints: Collection[str]) -> Iterator[RawRow]:
    for number, line in enumerate(io.StringIO(content.decode("utf-8-sig"), newline=None), 1):
        if line.strip():
            try:
                record = json.loads(line)
            except json.JSONDecodeError as error:
                raise UserError(f"line {number} is not valid JSON ({error.msg})") from error
            yield _named_cells(f"line {number}", record)


def _parquet(content: bytes, hints: Collection[str]) -> Iterator[RawRow]:
    file = pq.ParquetFile(pa.BufferReader(content))
    _check_size(sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups)))
    for number, record in enumerate(file.read().to_pylist(), 1):
        yield _named_cells(f"row {number}", record)


def _named_cells(place: str, record: object) -> RawRow:
    if not isinstance(record, dict):
        raise UserError(f'{place} is not a record with named fields, such as {{"prompt": "..."}}')
    cells = {column_key(key): value for key, value in record.items()}
    if len(cells) < len(record):
        raise UserError(f"{place} has fields whose names differ only in case or spacing; rename one")
    return RawRow(place, cells)


_PARSERS: dict[str, Callable[[bytes, Collection[str]], Iterator[RawRow]]] = {
    ".csv": _delimited,
    ".tsv": _delimited,
    ".txt": _delimited,
    ".json": _json,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".parquet": _parquet,
}
