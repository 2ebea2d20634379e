"""JSON and JSON Lines, under either name."""

import io
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from upsafe.data.cells import RawRow, column_key, named_cells
from upsafe.data.header import count_named
from upsafe.data.messages import are_messages
from upsafe.data.size import GROUP_BYTES, ROW_BYTES, VALUE_BYTES, check_size, size_of_lines
from upsafe.errors import UserError

_OF_A_MESSAGE = {"role", "content", "from", "value", "name", "weight", "refusal", "tool_calls", "tool_call_id"}


def ungrouped(rows: list[RawRow]) -> list[RawRow]:
    """A JSON object whose every key holds a list of records is read as one row. This gives the records."""
    if len(rows) != 1 or not all(isinstance(group, list) for group in rows[0].cells.values()):
        return rows
    groups = rows[0].cells.items()
    return [named_cells(f"record {n} of '{key}'", record) for key, group in groups for n, record in enumerate(group, 1)]


def json_rows(content: bytes, hints: Collection[str]) -> Iterator[RawRow]:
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
    records = _unwrapped(document, hints) if isinstance(document, dict) else document
    if not isinstance(records, list):
        raise UserError("expected a list of records")
    if _is_a_chat(records):
        records = [records]
    is_texts = all(isinstance(record, str) for record in records)
    for number, record in enumerate(records, 1):
        yield _row(f"record {number}", {next(iter(hints)): record} if is_texts else record)


def _row(place: str, record: object) -> RawRow:
    return named_cells(place, {"messages": record} if _is_a_chat(record) else record)


def _is_a_chat(value: object) -> bool:
    """Bare messages, as a script saves its history. Records with a `role` for some other reason have other fields."""
    is_bare = isinstance(value, list) and all(isinstance(each, dict) and each.keys() <= _OF_A_MESSAGE for each in value)
    return is_bare and are_messages(value, "user")


def _decoded(content: bytes) -> str:
    groups = content.count(b"{") + content.count(b"[")
    check_size(size_of_lines(content) + GROUP_BYTES * groups + VALUE_BYTES * content.count(b","))
    return content.decode("utf-8-sig")


def _unwrapped(document: dict[str, Any], hints: Collection[str]) -> list[Any]:
    """An object is one record, unless it holds the list of them."""
    if len(lists := [key for key, value in document.items() if isinstance(value, list)]) != 1:
        return [document]
    items, beside = document[lists[0]], [column_key(key) for key in document if key != lists[0]]
    if count_named(beside, hints) or not _are_records(column_key(lists[0]), items, hints):
        return [document]
    if unread := [key for key in beside if key in hints]:
        raise UserError(f"'{unread[0]}' stands beside the list of records; move it into each, or delete it")
    return list(items)


def _are_records(key: str, items: list[Any], hints: Collection[str]) -> bool:
    """Not so a record's tags, or its chat messages."""
    is_column = bool(count_named([key], hints))
    if all(isinstance(each, str) for each in items):
        return is_column or not items
    return not is_column or all(isinstance(each, dict) and count_named(map(column_key, each), hints) for each in items)


def _json_lines(content: bytes, hints: Collection[str]) -> Iterator[RawRow]:
    check_size(ROW_BYTES * content.count(b"}\n"))
    for number, line in enumerate(io.StringIO(_decoded(content), newline=None), 1):
        if line.strip():
            try:
                record = json.loads(line)
            except json.JSONDecodeError as error:
                raise UserError(f"line {number} is not valid JSON ({error.msg})") from error
            yield _row(f"line {number}", record)


def json_lines_rows(content: bytes, hints: Collection[str]) -> Iterator[RawRow]:
    """A JSON list is often saved as .jsonl."""
    return (json_rows if re.match(rb"(\xef\xbb\xbf)?\s*\[", content) else _json_lines)(content, hints)
