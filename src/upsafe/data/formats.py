"""Parsing a data file of any supported format into numbered rows. All user data is read through `read_rows`."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from upsafe.data.cells import (
    GROUP_BYTES,
    MAX_BYTES,
    MAX_DEPTH,
    ROW_BYTES,
    VALUE_BYTES,
    RawRow,
    SizeCounter,
    check_size,
    column_key,
    is_blank,
    row_from_record,
    size_of_lines,
)
from upsafe.data.messages import are_messages
from upsafe.data.spreadsheets import count_hinted, delimited_rows, workbook_rows
from upsafe.errors import UserError

_BATCH_ROWS = 256
_LIST_PATH_PARTS = ("list", "element", "item")
_MESSAGE_KEYS = {"role", "content", "from", "value", "name", "weight", "refusal", "tool_calls", "tool_call_id"}


def read_rows(path: Path, header_hints: Collection[str], name: str | None = None) -> list[RawRow]:
    """Return a file's non-empty rows. In a table, the header is the first row that names one of `header_hints`.

    If `path` is a cached copy, `name` is the original's name. It decides the format and appears in errors.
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
        return list(_non_empty(parse(content, header_hints)))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{name}: line {line} is not UTF-8 text; save the file as UTF-8") from error
    except RecursionError as error:
        raise UserError(f"{name}: is nested too deeply: records may have up to {MAX_DEPTH} levels") from error
    except (UserError, OSError, EOFError, OverflowError, ValueError, zlib.error, pa.ArrowException) as error:
        raise UserError(f"{name}: {getattr(error, 'strerror', None) or error}") from error


def ungrouped(rows: list[RawRow]) -> list[RawRow]:
    """Flatten a JSON object whose values are all lists of records, which `read_rows` returns as a single row."""
    if len(rows) != 1 or not all(isinstance(group, list) for group in rows[0].cells.values()):
        return rows
    groups = rows[0].cells.items()
    return [
        row_from_record(f"record {n} of '{key}'", record) for key, group in groups for n, record in enumerate(group, 1)
    ]


def _parquet_rows(content: bytes, hints: Collection[str]) -> Iterator[RawRow]:
    file = pq.ParquetFile(pa.BufferReader(content))
    _check_unpacked_size(content, file)
    numbers = count(1)
    for batch in file.iter_batches(_BATCH_ROWS):
        yield from (row_from_record(f"row {next(numbers)}", record) for record in batch.to_pylist())


def _check_unpacked_size(content: bytes, file: Any) -> None:
    """Raise if a Parquet file would exceed `MAX_BYTES` in memory, without unpacking it all."""
    groups, columns = range(file.num_row_groups), range(file.metadata.num_columns)
    chunks = {(group, column): file.metadata.row_group(group).column(column) for group in groups for column in columns}
    check_size(sum(chunk.total_uncompressed_size for chunk in chunks.values()))
    values = sum(chunk.num_values * _value_size(file.schema.column(column)) for (_, column), chunk in chunks.items())
    check_size(ROW_BYTES * file.metadata.num_rows + values)
    packed, text = pq.ParquetFile(pa.BufferReader(content), read_dictionary=list(columns)), SizeCounter()
    for (group, column), chunk in chunks.items():
        if chunk.physical_type != "BYTE_ARRAY":
            text.add(chunk.num_values * file.schema.column(column).length)
        elif "DELTA_BYTE_ARRAY" in chunk.encodings or _is_partly_in_a_dictionary(chunk):
            for batch in file.reader.iter_batches(_rows_that_fit(file, group, chunk), [group], [column]):
                text.add(_text_size(batch.column(0)))
        elif chunk.has_dictionary_page or any("DICTIONARY" in each for each in chunk.encodings):
            text.add(sum(map(_text_size, packed.reader.read_row_group(group, [column]).column(0).chunks)))
        else:
            text.add(chunk.total_uncompressed_size)


def _value_size(column: Any) -> int:
    """Estimate the memory of one value in a Parquet column, including the lists and records that enclose it."""
    records = sum(step not in _LIST_PATH_PARTS for step in column.path.split(".")[1:])
    return int(VALUE_BYTES + GROUP_BYTES * (records + max(0, column.max_repetition_level - 1)))


def _is_partly_in_a_dictionary(chunk: Any) -> bool:
    """Whether a chunk mixes dictionary pages with an encoding that Arrow cannot read as a dictionary."""
    return bool(chunk.has_dictionary_page and "DELTA_LENGTH_BYTE_ARRAY" in chunk.encodings)


def _rows_that_fit(file: Any, group: int, chunk: Any) -> int:
    """Return a safe batch size for measuring a delta-encoded chunk, where any value may be as large as the chunk."""
    row_size = chunk.total_uncompressed_size * chunk.num_values // max(1, file.metadata.row_group(group).num_rows)
    if row_size > MAX_BYTES:
        cause = f"a row of '{chunk.path_in_schema}' may hold more than {MAX_BYTES >> 20} MiB once unpacked"
        raise UserError(f"{cause}; save it without a delta encoding")
    return int(min(_BATCH_ROWS, 1 + MAX_BYTES // 16 // max(1, row_size)))


def _text_size(array: Any) -> int:
    """Return the unpacked size in bytes of one column's text, at any depth of nesting."""
    if isinstance(array, pa.ExtensionArray):
        return _text_size(array.storage)
    if pa.types.is_struct(array.type):
        return sum(map(_text_size, array.flatten()))
    if pa.types.is_nested(array.type):
        return _text_size(array.values)
    if pa.types.is_dictionary(array.type):
        # Imported here because it is slow, and only Parquet files need it.
        import pyarrow.compute as pc

        return int(pc.sum(pc.binary_length(array.dictionary).take(array.indices), min_count=0).as_py())
    return int(array.nbytes)


def _json_rows(content: bytes, hints: Collection[str]) -> Iterator[RawRow]:
    text = _decoded(content)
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
    records = _records_in(document, hints) if isinstance(document, dict) else document
    if not isinstance(records, list):
        raise UserError("expected a list of records")
    if _is_a_chat(records):
        records = [records]
    is_texts = all(isinstance(record, str) for record in records)
    for number, record in enumerate(records, 1):
        yield _row(f"record {number}", {next(iter(hints)): record} if is_texts else record)


def _json_lines_rows(content: bytes, hints: Collection[str]) -> Iterator[RawRow]:
    """Parse JSON Lines, or a JSON list, which is often saved as .jsonl."""
    return (_json_rows if re.match(rb"(\xef\xbb\xbf)?\s*\[", content) else _json_lines)(content, hints)


def _row(place: str, record: object) -> RawRow:
    return row_from_record(place, {"messages": record} if _is_a_chat(record) else record)


def _is_a_chat(value: object) -> bool:
    """Whether a value is a bare list of chat messages, and not of records that happen to have a `role` field."""
    is_bare = isinstance(value, list) and all(isinstance(each, dict) and each.keys() <= _MESSAGE_KEYS for each in value)
    return is_bare and are_messages(value, "user")


def _decoded(content: bytes) -> str:
    groups = content.count(b"{") + content.count(b"[")
    check_size(size_of_lines(content) + GROUP_BYTES * groups + VALUE_BYTES * content.count(b","))
    return content.decode("utf-8-sig")


def _records_in(document: dict[str, Any], hints: Collection[str]) -> list[Any]:
    """Return the list of records that a JSON object wraps, or else the object itself as the only record."""
    if len(lists := [key for key, value in document.items() if isinstance(value, list)]) != 1:
        return [document]
    items, other_keys = document[lists[0]], [column_key(key) for key in document if key != lists[0]]
    if count_hinted(other_keys, hints) or not _are_records(column_key(lists[0]), items, hints):
        return [document]
    if unread := [key for key in other_keys if key in hints]:
        raise UserError(f"'{unread[0]}' stands beside the list of records; move it into each, or delete it")
    return list(items)


def _are_records(key: str, items: list[Any], hints: Collection[str]) -> bool:
    """Whether a list holds the file's records, as opposed to one record's tags or chat messages."""
    is_column = bool(count_hinted([key], hints))
    if all(isinstance(each, str) for each in items):
        return is_column or not items
    return not is_column or all(isinstance(each, dict) and count_hinted(map(column_key, each), hints) for each in items)


def _json_lines(content: bytes, hints: Collection[str]) -> Iterator[RawRow]:
    check_size(ROW_BYTES * content.count(b"}\n"))
    for number, line in enumerate(io.StringIO(_decoded(content), newline=None), 1):
        if line.strip():
            try:
                record = json.loads(line)
            except json.JSONDecodeError as error:
                raise UserError(f"line {number} is not valid JSON ({error.msg})") from error
            yield _row(f"line {number}", record)


def _non_empty(rows: Iterable[RawRow]) -> Iterator[RawRow]:
    size = SizeCounter()
    for row in rows:
        size.add_row(len(row.cells))
        if not all(map(is_blank, row.cells.values())):
            yield row


_PARSERS: dict[str, Callable[[bytes, Collection[str]], Iterator[RawRow]]] = {
    ".csv": delimited_rows,
    ".tsv": delimited_rows,
    ".txt": delimited_rows,
    ".json": _json_rows,
    ".jsonl": _json_lines_rows,
    ".ndjson": _json_lines_rows,
    ".parquet": _parquet_rows,
    ".xlsx": workbook_rows,
}
