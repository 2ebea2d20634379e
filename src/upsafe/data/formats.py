"""Turning a file into numbered rows of named cells. Every reader of users' data goes through here."""

import gzip
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

import pyarrow as pa

from upsafe.data.cells import MAX_DEPTH, RawRow, is_blank
from upsafe.data.delimited import delimited_rows
from upsafe.data.json_records import json_lines_rows, json_rows
from upsafe.data.parquet import parquet_rows
from upsafe.data.size import MAX_BYTES, Tally, check_size
from upsafe.data.workbook import workbook_rows
from upsafe.errors import UserError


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
        return list(_filled(parse(content, header_hints)))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{name}: line {line} is not UTF-8 text; save the file as UTF-8") from error
    except RecursionError as error:
        raise UserError(f"{name}: is nested too deeply: records may have up to {MAX_DEPTH} levels") from error
    except (UserError, OSError, EOFError, OverflowError, ValueError, zlib.error, pa.ArrowException) as error:
        raise UserError(f"{name}: {getattr(error, 'strerror', None) or error}") from error


def _filled(rows: Iterable[RawRow]) -> Iterator[RawRow]:
    tally = Tally()
    for row in rows:
        tally.add_row(len(row.cells))
        if not all(map(is_blank, row.cells.values())):
            yield row


_PARSERS: dict[str, Callable[[bytes, Collection[str]], Iterator[RawRow]]] = {
    ".csv": delimited_rows,
    ".tsv": delimited_rows,
    ".txt": delimited_rows,
    ".json": json_rows,
    ".jsonl": json_lines_rows,
    ".ndjson": json_lines_rows,
    ".parquet": parquet_rows,
    ".xlsx": workbook_rows,
}
