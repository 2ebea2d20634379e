"""Parsing CSV and Excel files, including finding a header that has titles or notes above it.

`hints` are the column names that the caller looks for. The first is the main one, such as `prompt`.
"""

import csv
import io
import re
import warnings
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice, zip_longest
from typing import Any, NamedTuple
from zipfile import ZipFile

from upsafe.data.cells import (
    LINE_BYTES,
    MAX_BYTES,
    VALUE_BYTES,
    RawRow,
    SizeCounter,
    Unreadable,
    check_size,
    is_blank,
    no_column,
    short_key,
    size_of_lines,
)
from upsafe.errors import UserError

_SEARCHED_ROWS = 50
# These column names are not evidence of a header, since they could also be a title or a one-word prompt.
_ALSO_TITLES = ("system", "history")
_PLAIN_NAME = re.compile(r"[^\W_]*(_[^\W_]+)?")
# Matches a cell after `column_key`, which turns spaces into underscores. Chinese and Japanese have no spaces.
_SENTENCE = re.compile(r"[.?!。？！]\Z|_[^_]+_|[\u3040-\u9fff]{6}")
_ONE_WORD = re.compile("[a-z]{3,}")
_OPENS_A_REQUEST = re.compile("(?:tell|write|give|name|explain|describe|help|please|what|how|why|who|can|is|i)_")
_NUMBER = re.compile(r"\A_?\d[\d.,_/:]*\Z")

_DELIMITERS = ",;\t|"
# A delimiter that does not occur in text, so that a one-column file keeps its commas.
_NO_DELIMITER = "\x1f"
_MAX_HEADER_LINES = 50

_HEADER_WITHIN_ROWS = 1000
_EMPTY_CELL_BYTES = 8
_AS_TEXT_HINT = "format the column as text, and type it again"


class _Header(NamedTuple):
    """A row that may be the header. It spans lines `first` to `last`, since a name may contain a line break."""

    # The word for a row in error messages: "line" or "row".
    unit: str
    first: int
    last: int
    # The row's cells as split by each possible delimiter. `delimiter` is the likeliest one.
    splits: Mapping[str, list[str]]
    delimiter: str = ""

    @property
    def columns(self) -> list[str]:
        return self.splits[self.delimiter]

    def n_hinted(self, hints: Collection[str]) -> int:
        return count_hinted(self.columns, hints)


def count_hinted(columns: Iterable[str], hints: Collection[str]) -> int:
    return len(set(columns).intersection(hints).difference(_ALSO_TITLES))


def _find_header(filled_rows: Iterable[_Header], hints: Collection[str]) -> _Header | None:
    """Return the first row that names a hinted column and is neither title nor data."""
    rows, skipped = list(islice(filled_rows, _SEARCHED_ROWS)), []
    for index, row in enumerate(rows):
        if not row.n_hinted(hints) or (rows[index + 1 :] and _is_title(row, rows[index + 1], hints)):
            continue
        # Skip repeats of a doubtful header too: choosing one would lose the rows above it.
        if row.columns in skipped or _is_data(rows, index, hints):
            skipped.append(row.columns)
            continue
        if repeated := [key for key in hints if row.columns.count(key) > 1]:
            raise UserError(f"{row.unit} {row.last}: two columns are named '{repeated[0]}'; rename one")
        _check_no_better_header(rows, index, hints)
        return row
    if skipped and next(iter(hints)) in skipped[0]:
        doubtful = next(row for row in rows if row.columns == skipped[0])
        hint = "put the header in the first row, with a short name for each column"
        raise UserError(f"{doubtful.unit} {doubtful.last} could be the header or a row of data; {hint}")
    return None


def delimited_rows(content: bytes, hints: Collection[str]) -> Iterator[RawRow]:
    check_size(size_of_lines(content) + VALUE_BYTES * sum(map(content.count, _DELIMITERS.encode())))
    text = content.decode("utf-8-sig")
    if not text.strip():
        return
    csv.field_size_limit(MAX_BYTES)
    lines = io.StringIO(text, newline=None).readlines()
    found = _delimited_header(lines, hints)
    header_line, header, delimiter = found.last, found.columns, found.delimiter
    # A table pasted from a chat ends with the fence that opened above its header.
    if any(line.startswith("```") for line in lines[:header_line]) and text.rstrip().endswith("\n```"):
        lines = lines[: max(number for number, line in enumerate(lines) if line.startswith("```"))]
    named_width = max(index for index, key in enumerate(header, 1) if key)
    rows, size = [], SizeCounter()
    for row in _csv_rows(lines, header_line, delimiter):
        if row[1] and not _repeats_header(row[1], header):
            size.add_row(len(header))
            rows.append(row)
    # A spreadsheet pads every row, even under unnamed columns. Otherwise extra cells mean an unquoted delimiter.
    is_full = all(len(cells) == len(header) for _, cells, _ in rows)
    for line, cells, spans_lines in rows:
        if any(cell.strip() for cell in cells[len(header) if is_full else named_width :]):
            raise UserError(f"line {line} has more cells than the header; put quotes around text with {delimiter!r}")
        by_column = {key: cell for key, cell in zip_longest(header, cells, fillvalue="") if key}
        yield RawRow(f"line {line}", by_column, spans_lines)


def workbook_rows(content: bytes, hints: Collection[str]) -> Iterator[RawRow]:
    try:
        with warnings.catch_warnings(action="ignore"):  # openpyxl warns about styles and extensions that it drops.
            rows = list(_read_workbook(content, hints))
    except UserError:
        raise
    # openpyxl's errors share no base class.
    except Exception as error:
        raise UserError(f"is damaged, locked by a password, or no xlsx workbook ({error}); save it again") from error
    return iter(rows)


def _is_data(rows: Sequence[_Header], index: int, hints: Collection[str]) -> bool:
    """Whether a row that names a column is really data: "question" may also be a category, or a one-word prompt."""
    row, main_hint = rows[index], next(iter(hints))
    above = [each.splits[row.delimiter] for each in rows[:index]]
    below = [cells for each in rows[index + 1 :] if (cells := each.splits[row.delimiter]) != row.columns]
    names = [column for column, key in enumerate(row.columns) if key in hints]
    others = [column for column, key in enumerate(row.columns) if key and key not in hints]
    width = len(names) + len(others)
    has_sentence = any(_SENTENCE.search(row.columns[column]) for column in others)
    if main_hint in row.columns and (width == 1 or (row.n_hinted(hints) > 1 and not has_sentence)):
        return False
    # If the cells below are all single words, this cell is one more category.
    tags = _cells(below, names[0])
    if main_hint not in row.columns and len(names) == 1 and others and tags and all(map(_ONE_WORD.fullmatch, tags)):
        return True
    heads_prompts = any(_mostly(_SENTENCE, below, column) for column in names)
    # With no rows below to compare with, a sentence is taken to be data.
    has_values = any(_is_like_its_column(row.columns[each], below, each) for each in others) if below else has_sentence
    is_under_table = bool(above) and rows[index - 1].last + 1 == row.first and sum(map(bool, above[-1])) >= width
    if is_under_table:
        if has_values or any(_recurs(row.columns, column, [*above, *below]) for column in (*names, *others)):
            return True
        # A single row above may be a title. Several rows, or a sentence, may be the start of the table.
        first = above[0][0]
        has_title = len(above) == 1 and not (first.endswith((".", "?", "!")) or _OPENS_A_REQUEST.match(first))
        return row.n_hinted(hints) == 1 and not (heads_prompts and (main_hint in row.columns or has_title))
    if above and width > 1 and not any(len(cells) > 1 for cells in below):
        return True
    return has_values and not heads_prompts


def _cells(rows: Sequence[list[str]], column: int) -> list[str]:
    return [cells[column] for cells in rows if column < len(cells) and cells[column]]


def _mostly(pattern: re.Pattern[str], rows: Sequence[list[str]], column: int) -> bool:
    cells = _cells(rows, column)
    return bool(cells) and 2 * sum(bool(pattern.search(cell)) for cell in cells) >= len(cells)


def _is_like_its_column(cell: str, rows: Sequence[list[str]], column: int) -> bool:
    """Whether a cell is a sentence among sentences, or a number among numbers."""
    return any(kind.search(cell) and _mostly(kind, rows, column) for kind in (_SENTENCE, _NUMBER))


def _recurs(cells: list[str], column: int, rows: Sequence[list[str]]) -> bool:
    return cells[column] in _cells(rows, column)


def _check_no_better_header(rows: Sequence[_Header], index: int, hints: Collection[str]) -> None:
    """Raise if a later row is a likelier header, since a note such as "Goal, our first test" also names a column."""
    header, main_hint = rows[index], next(iter(hints))
    for later, row in enumerate(rows[index + 1 :], index + 1):
        if row.columns == header.columns or len(row.columns) < 2 or not all(map(_PLAIN_NAME.fullmatch, row.columns)):
            continue
        later_rank, header_rank = ((main_hint in each.columns, each.n_hinted(hints)) for each in (row, header))
        is_set_apart = rows[later - 1].last + 1 < row.first
        is_likelier = later_rank > header_rank or (later_rank == header_rank and is_set_apart)
        if is_likelier and not _is_data(rows, later, hints):
            hint = "delete the rows above it, or choose the column with `columns` or --column"
            raise UserError(f"{header.unit} {header.last} or {row.last} could be the header; {hint}")


def _is_title(row: _Header, following: _Header, hints: Collection[str]) -> bool:
    """Whether a row is a one-word title such as "Prompts" above the real header. Raise if that is unclear."""
    if sum(map(bool, row.columns)) > 1 or not following.n_hinted(hints):
        return False
    if following.n_hinted(hints) > 1 or all(map(_PLAIN_NAME.fullmatch, following.columns)):
        return True
    if next(iter(hints)) in row.columns:
        return False
    raise UserError(f"{row.unit} {row.last} or {following.last} could be the header; delete a title, or quote a prompt")


def _repeats_header(cells: list[str], header: list[str]) -> bool:
    """Whether a row repeats the header, as happens when files are concatenated."""
    return len(cells) == len(header) and all(short_key(cell) == key for cell, key in zip(cells, header, strict=True))


def _csv_rows(lines: list[str], after: int, delimiter: str) -> Iterator[tuple[int, list[str], bool]]:
    """Yield each CSV row's first line number, its cells, and whether it spans several lines."""
    reader, line = _csv_reader(lines[after:], delimiter), after + 1
    try:
        for cells in reader:
            yield line, cells, after + reader.line_num > line
            line = after + reader.line_num + 1
    except csv.Error as error:
        hint = "a cell that opens with a quote must end with one, and have any inner quotes doubled"
        raise UserError(f"line {line} has a misplaced quote ({hint})") from error


def _csv_reader(lines: list[str], delimiter: str, strict: bool = True) -> Any:
    """Return a CSV reader. It is strict by default, or a stray opening quote would swallow the rows after it."""
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _delimited_header(lines: list[str], hints: Collection[str]) -> _Header:
    if header := _find_header(_candidate_headers(lines, hints), hints):
        return header
    first = next(line for line in lines if line.strip()).strip()[:120]
    raise UserError(no_column(next(iter(hints)), f"the first row is {first!r}"))


def _candidate_headers(lines: list[str], hints: Collection[str]) -> Iterator[_Header]:
    """Yield each non-empty row as a candidate header, skipping the lines inside quoted cells."""
    taken = 0
    for start, line in enumerate(lines):
        if start >= taken and line.strip(_DELIMITERS + " \n"):
            yield (row := _as_header(lines, start, hints))
            taken = row.last


def _as_header(lines: list[str], start: int, hints: Collection[str]) -> _Header:
    splits, lengths = {}, {}
    for delimiter in _DELIMITERS + _NO_DELIMITER:
        try:
            cells = next(reader := _csv_reader(lines[start : start + _MAX_HEADER_LINES], delimiter))
        except csv.Error:
            cells = next(reader := _csv_reader([lines[start]], delimiter, strict=False))
        splits[delimiter], lengths[delimiter] = list(map(short_key, cells)), reader.line_num
    best = max(_DELIMITERS, key=lambda each: (count_hinted(splits[each], hints), len(splits[each])))
    return _Header("line", start + 1, start + lengths[best], splits, best if len(splits[best]) > 1 else _NO_DELIMITER)


def _read_workbook(content: bytes, hints: Collection[str]) -> Iterator[RawRow]:
    from openpyxl import load_workbook

    archive = ZipFile(io.BytesIO(content))
    check_size(sum(member.file_size for member in archive.infolist()))
    # Load twice, for results and for formulas: a formula with no saved result would look like an empty cell.
    results, formulas = (load_workbook(io.BytesIO(content), read_only=True, data_only=each) for each in (True, False))
    for sheet in (*results.worksheets, *formulas.worksheets):
        sheet.reset_dimensions()  # Some programs save wrong dimensions, which would truncate the table.
    title, header = _find_sheet(results.worksheets, hints)
    area = {"min_row": header.last + 1, "max_col": len(header.columns)}
    merged = _merged_row_spans(archive.read(results[title]._worksheet_path))
    both, above = zip(results[title].iter_rows(**area), formulas[title].iter_rows(**area), strict=True), list[object]()
    size, text = SizeCounter(), SizeCounter()
    for number, (cells, sources) in enumerate(both, header.last + 1):
        # Both can outgrow the file: openpyxl fills in omitted rows, and a shared string is stored only once.
        size.add(LINE_BYTES + _EMPTY_CELL_BYTES * len(cells))
        values = list(map(_cell_value, cells, sources))
        for column, value in enumerate(above):
            if _continues_merged_cell(merged.get(column + 1, []), number):
                values[column] = value
        above = values
        text.add(sum(len(value) for value in values if isinstance(value, str)))
        if not all(map(is_blank, values)) and _keys(values) != header.columns:
            size.add_row(len(values))
            by_column = {key: value for key, value in zip(header.columns, values, strict=True) if key}
            yield RawRow(f"row {number}", by_column)


def _merged_row_spans(sheet: bytes) -> dict[int, list[tuple[int, int]]]:
    """Map each column to the first and last rows of its merged cells. openpyxl omits them in read-only mode."""
    from openpyxl.utils import range_boundaries

    spans: dict[int, list[tuple[int, int]]] = {}
    for area in re.findall(rb'<(?:\w+:)?mergeCell ref="([A-Z0-9:]+)"', sheet):
        column, first, _, last = range_boundaries(area.decode())
        spans.setdefault(column, []).append((first, last))
    return {column: sorted(in_column) for column, in_column in spans.items()}


def _continues_merged_cell(spans: list[tuple[int, int]], row: int) -> bool:
    started = bisect_left(spans, (row, 0))
    return started > 0 and row <= spans[started - 1][1]


def _find_sheet(sheets: list[Any], hints: Collection[str]) -> tuple[str, _Header]:
    """Return the title and header of the only visible sheet that has a hinted column."""
    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    found = [
        (sheet.title, header) for sheet in visible if (header := _find_header(_sheet_candidate_headers(sheet), hints))
    ]
    if len(found) > 1:
        raise UserError(f"the sheets {found[0][0]!r} and {found[1][0]!r} could both hold the data; hide or delete one")
    if not found:
        raise UserError(no_column(next(iter(hints)), "no visible sheet has such a header"))
    return found[0]


def _sheet_candidate_headers(sheet: Any) -> Iterator[_Header]:
    for number, values in enumerate(sheet.iter_rows(max_row=_HEADER_WITHIN_ROWS, values_only=True), 1):
        if any(keys := _keys(values)):
            yield _Header("row", number, number, {"": keys[: max(index for index, key in enumerate(keys, 1) if key)]})


def _keys(values: Any) -> list[str]:
    return ["" if is_blank(value) else short_key(value) for value in values]


def _cell_value(cell: Any, source: Any) -> object:
    from openpyxl.utils.escape import unescape

    if cell.data_type == "e":
        return Unreadable(f"shows the error {cell.value}; {_AS_TEXT_HINT}")
    if cell.value is None:
        # A formula whose result is empty text has the type `str`.
        is_lost = source.data_type == "f" and cell.data_type != "str"
        return (
            Unreadable(f"is a formula with no saved result; save it in Excel, or {_AS_TEXT_HINT}") if is_lost else None
        )
    if cell.is_date:
        return Unreadable(f"was turned into the date or time {cell.value}; {_AS_TEXT_HINT}")
    if isinstance(cell.value, bool):
        return str(cell.value).upper()
    if isinstance(cell.value, int) and re.fullmatch("0+", cell.number_format):
        return str(cell.value).zfill(len(cell.number_format))
    return unescape(cell.value) if isinstance(cell.value, str) else cell.value
