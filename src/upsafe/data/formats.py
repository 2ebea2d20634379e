"""Turning a file into numbered rows of named cells. Every reader of users' data goes through here."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from itertools import count
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from upsafe.data.cells import MAX_BYTES, MAX_DEPTH, RawRow, check_depth, check_size, column_key, is_blank
from upsafe.data.delimited import delimited_rows
from upsafe.data.header import count_named
from upsafe.data.workbook import workbook_rows
from upsafe.errors import UserError

_PARQUET_BATCH = 256


def read_rows(path: Path, header_hints: Collection[str], name: str | None = None) -> list[RawRow]:
    """The file's non-empty rows. `name` gives the format and appears in errors, where the path is a cached copy's.

    In a table, the header is the first row with a column named in `header_hints`.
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
        check_size(len(content))
        return [row for row in parse(content, header_hints) if not all(map(is_blank, row.cells.values()))]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{name}: line {line} is not UTF-8 text; save the file as UTF-8") from error
    except RecursionError as error:
        raise UserError(f"{name}: is nested too deeply: records may have up to {MAX_DEPTH} levels") from error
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
        is_wrapper = len(lists) == 1 and not count_named(map(column_key, document), hints)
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


def _lines_or_list(content: bytes, hints: Collection[str]) -> Iterator[RawRow]:
    """A JSON list is often saved as .jsonl."""
    return (_json if re.match(rb"(\xef\xbb\xbf)?\s*\[", content) else _json_lines)(content, hints)


def _parquet(content: bytes, hints: Collection[str]) -> Iterator[RawRow]:
    file = pq.ParquetFile(pa.BufferReader(content))
    check_size(sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups)))
    # That size counts a repeated value once.
    size, numbers = 0, count(1)
    for batch in file.iter_batches(_PARQUET_BATCH):
        check_size(size := size + batch.nbytes)
        yield from (_named_cells(f"row {next(numbers)}", record) for record in batch.to_pylist())


def _named_cells(place: str, record: object) -> RawRow:
    if not isinstance(record, dict):
        raise UserError(f'{place} is not a record with named fields, such as {{"prompt": "..."}}')
    check_depth(place, record)
    cells = {column_key(key): value for key, value in record.items()}
    if len(cells) < len(record):
        raise UserError(f"{place} has fields whose names differ only in case or spacing; rename one")
    return RawRow(place, cells)


_PARSERS: dict[str, Callable[[bytes, Collection[str]], Iterator[RawRow]]] = {
    ".csv": delimited_rows,
    ".tsv": delimited_rows,
    ".txt": delimited_rows,
    ".json": _json,
    ".jsonl": _lines_or_list,
    ".ndjson": _lines_or_list,
    ".parquet": _parquet,
    ".xlsx": workbook_rows,
}
