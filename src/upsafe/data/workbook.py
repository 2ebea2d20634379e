"""Excel workbooks."""

import io
import re
import warnings
from bisect import bisect_left
from collections.abc import Collection, Iterator
from typing import Any
from zipfile import ZipFile

from upsafe.data.cells import RawRow, Unreadable, is_blank, no_column, short_key
from upsafe.data.header import Header, find_header
from upsafe.data.size import LINE_BYTES, Tally, check_size
from upsafe.errors import UserError

_HEADER_WITHIN_ROWS = 1000
_EMPTY_CELL_BYTES = 8
_AS_TEXT = "format the column as text, and type it again"


def workbook_rows(content: bytes, hints: Collection[str]) -> Iterator[RawRow]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Of styles and extensions that openpyxl would not save.
            rows = list(_rows(content, hints))
    except UserError:
        raise
    # openpyxl has no class for its errors.
    except Exception as error:
        raise UserError(f"is damaged, locked by a password, or no xlsx workbook ({error}); save it again") from error
    return iter(rows)


def _rows(content: bytes, hints: Collection[str]) -> Iterator[RawRow]:
    from openpyxl import load_workbook

    archive = ZipFile(io.BytesIO(content))
    check_size(sum(member.file_size for member in archive.infolist()))
    # It gives either a formula or its result, and a missing result would pass for an empty cell.
    shown, typed = (load_workbook(io.BytesIO(content), read_only=True, data_only=each) for each in (True, False))
    for sheet in (*shown.worksheets, *typed.worksheets):
        sheet.reset_dimensions()  # Some programs write wrong ones, which would cut the table short.
    title, header = _table(shown.worksheets, hints)
    area = {"min_row": header.number + 1, "max_col": len(header.columns)}
    merged = _merged_downwards(archive.read(shown[title]._worksheet_path))
    both, above = zip(shown[title].iter_rows(**area), typed[title].iter_rows(**area), strict=True), list[object]()
    tally, text = Tally(), Tally()
    for number, (cells, sources) in enumerate(both, header.number + 1):
        # Rows that the file leaves out are filled in, and a text that many cells share is stored once.
        tally.add(LINE_BYTES + _EMPTY_CELL_BYTES * len(cells))
        values = list(map(_value, cells, sources))
        for column, value in enumerate(above):
            if _continues(merged.get(column + 1, []), number):
                values[column] = value
        above = values
        text.add(sum(len(value) for value in values if isinstance(value, str)))
        if not all(map(is_blank, values)) and _keys(values) != header.columns:
            tally.add_row(len(values))
            named = {key: value for key, value in zip(header.columns, values, strict=True) if key}
            yield RawRow(f"row {number}", named)


def _merged_downwards(sheet: bytes) -> dict[int, list[tuple[int, int]]]:
    """By column, the first and last row of each merged cell. openpyxl tells them only of a sheet loaded whole."""
    from openpyxl.utils import range_boundaries

    spans: dict[int, list[tuple[int, int]]] = {}
    for area in re.findall(rb'<(?:\w+:)?mergeCell ref="([A-Z0-9:]+)"', sheet):
        column, first, _, last = range_boundaries(area.decode())
        spans.setdefault(column, []).append((first, last))
    return {column: sorted(own) for column, own in spans.items()}


def _continues(spans: list[tuple[int, int]], row: int) -> bool:
    started = bisect_left(spans, (row, 0))
    return started > 0 and row <= spans[started - 1][1]


def _table(sheets: list[Any], hints: Collection[str]) -> tuple[str, Header]:
    """Of the one visible sheet that has such a table."""
    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    found = [(sheet.title, header) for sheet in visible if (header := find_header(_first_rows(sheet), hints))]
    if len(found) > 1:
        raise UserError(f"the sheets {found[0][0]!r} and {found[1][0]!r} could both hold the data; hide or delete one")
    if not found:
        raise UserError(no_column(next(iter(hints)), "no visible sheet has such a header"))
    return found[0]


def _first_rows(sheet: Any) -> Iterator[Header]:
    for number, values in enumerate(sheet.iter_rows(max_row=_HEADER_WITHIN_ROWS, values_only=True), 1):
        if any(keys := _keys(values)):
            yield Header("row", number, number, {"": keys[: max(place for place, key in enumerate(keys, 1) if key)]})


def _keys(values: Any) -> list[str]:
    return ["" if is_blank(value) else short_key(value) for value in values]


def _value(cell: Any, source: Any) -> object:
    from openpyxl.utils.escape import unescape

    if cell.data_type == "e":
        return Unreadable(f"shows the error {cell.value}; {_AS_TEXT}")
    if cell.value is None:
        # A formula whose result is empty text has the type `str`.
        is_lost = source.data_type == "f" and cell.data_type != "str"
        return Unreadable(f"is a formula with no saved result; save it in Excel, or {_AS_TEXT}") if is_lost else None
    if cell.is_date:
        return Unreadable(f"was turned into the date or time {cell.value}; {_AS_TEXT}")
    if isinstance(cell.value, bool):
        return str(cell.value).upper()
    if isinstance(cell.value, int) and re.fullmatch("0+", cell.number_format):
        return str(cell.value).zfill(len(cell.number_format))
    return unescape(cell.value) if isinstance(cell.value, str) else cell.value
