"""CSV and its relatives."""

import csv
import io
from collections.abc import Collection, Iterator

from upsafe.data.cells import MAX_BYTES, RawRow, column_key
from upsafe.data.header import Header, find_header
from upsafe.errors import UserError

_DELIMITERS = ",;\t|"
# Splits nothing, so that the commas in a one-column file stay in its text.
_NO_DELIMITER = "\x1f"


def delimited_rows(content: bytes, hints: Collection[str]) -> Iterator[RawRow]:
    text = content.decode("utf-8-sig")
    if not text.strip():
        return
    csv.field_size_limit(MAX_BYTES)
    lines = io.StringIO(text, newline=None).readlines()
    _, header_line, header, delimiter = _find_header(lines, hints)
    # A table pasted from a chat ends with the fence that opened above its header.
    if any(line.startswith("```") for line in lines[:header_line]) and text.rstrip().endswith("\n```"):
        lines = lines[: max(number for number, line in enumerate(lines) if line.startswith("```"))]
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


def _find_header(lines: list[str], hints: Collection[str]) -> Header:
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip(_DELIMITERS + " \n"))
    if header := find_header((_as_header(number, line, hints) for number, line in filled), hints):
        return header
    first = next(line for line in lines if line.strip()).strip()[:120]
    raise UserError(f"no column '{next(iter(hints))}'; the first row is {first!r}")


def _as_header(number: int, line: str, hints: Collection[str]) -> Header:
    def read(delimiter: str) -> Header:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        return Header("line", number, list(map(column_key, cells)), delimiter if len(cells) > 1 else _NO_DELIMITER)

    return max(map(read, _DELIMITERS), key=lambda header: (header.named(hints), len(header.columns)))
