"""Reading the file that a command is given."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from upsafe.errors import UserError
from upsafe.progress import say
from upsafe.settings import unknown

if TYPE_CHECKING:
    from upsafe.data.records import Reading


def column_mapping(options: Sequence[str] | None, fields: Sequence[str]) -> dict[str, list[str]]:
    mapping: dict[str, list[str]] = {}
    for option in options or ():
        field, equals, column = option.partition("=")
        if not equals:
            raise UserError(f"--column takes FIELD=NAME, such as prompt=Goal, but got {option!r}")
        if field not in fields:
            raise UserError(f"--column: {unknown('field', field, fields)}")
        mapping.setdefault(field, []).extend(filter(None, [column]))
    return mapping


def read_quietly(path: Path, columns: Sequence[str] | None, needs: tuple[str, ...]) -> "Reading":
    from upsafe.data.records import FIELDS, read_records
    from upsafe.data.source import Layout

    reading = read_records(path, Layout.model_validate({"columns": column_mapping(columns, FIELDS)}), needs=needs)
    if reading.conversations:
        say(f"{reading.conversations} records have a system prompt or earlier turns")
    return reading


def read_file(path: Path, columns: Sequence[str] | None, needs: tuple[str, ...] = ()) -> "Reading":
    from upsafe.data.records import describe_counts

    reading = read_quietly(path, columns, needs)
    if reading.left_out:
        say(f"{len(reading.records)} records; rows left out: {describe_counts(reading.left_out)}")
    return reading
