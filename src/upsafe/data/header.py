"""Finding the header of a table that may have titles and notes above it."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from upsafe.errors import UserError

_SEARCHED_ROWS = 50
# Columns whose names are no sign of a header, since a title or a one-word prompt may be the same.
_ALSO_TITLES = ("system", "history")
_PLAIN_NAME = re.compile(r"[^\W_]*(_[^\W_]+)?")
# Of cells as `column_key` gives them. Chinese and Japanese have no spaces.
_SENTENCE = re.compile(r"[.?!。？！]\Z|_[^_]+_|[\u3040-\u9fff]{6}")
_ONE_WORD = re.compile("[a-z]{3,}")
_OPENS_A_REQUEST = re.compile("(?:tell|write|give|name|explain|describe|help|please|what|how|why|who|can|is|i)_")
_NUMBER = re.compile(r"\A_?\d[\d.,_/:]*\Z")


class Header(NamedTuple):
    """A row that may be the header. It goes by its last line, since a name may have a line break."""

    # What the format calls a row.
    unit: str
    first: int
    number: int
    # Its cells under each delimiter, and the likeliest of those.
    readings: Mapping[str, list[str]]
    delimiter: str = ""

    @property
    def columns(self) -> list[str]:
        return self.readings[self.delimiter]

    def named(self, hints: Collection[str]) -> int:
        return count_named(self.columns, hints)


def count_named(columns: Iterable[str], hints: Collection[str]) -> int:
    return len(set(columns).intersection(hints).difference(_ALSO_TITLES))


def find_header(filled_rows: Iterable[Header], hints: Collection[str]) -> Header | None:
    """The first row that names a wanted column, and is neither a title nor data. The first hint is the most wanted."""
    rows, passed_over = list(islice(filled_rows, _SEARCHED_ROWS)), []
    for place, row in enumerate(rows):
        if not row.named(hints) or (rows[place + 1 :] and _is_title(row, rows[place + 1], hints)):
            continue
        # A later copy of a doubtful header would lose the rows between them.
        if row.columns in passed_over or _is_data(rows, place, hints):
            passed_over.append(row.columns)
            continue
        if repeated := [key for key in hints if row.columns.count(key) > 1]:
            raise UserError(f"{row.unit} {row.number}: two columns are named '{repeated[0]}'; rename one")
        _check_no_better_header(rows, place, hints)
        return row
    if passed_over and next(iter(hints)) in passed_over[0]:
        doubtful = next(row for row in rows if row.columns == passed_over[0])
        cure = "put the header in the first row, with a short name for each column"
        raise UserError(f"{doubtful.unit} {doubtful.number} could be the header or a row of data; {cure}")
    return None


def _is_data(rows: Sequence[Header], place: int, hints: Collection[str]) -> bool:
    """A cell such as "question" may be a category, or a prompt of one word."""
    row, wanted = rows[place], next(iter(hints))
    above = [each.readings[row.delimiter] for each in rows[:place]]
    below = [cells for each in rows[place + 1 :] if (cells := each.readings[row.delimiter]) != row.columns]
    names = [column for column, key in enumerate(row.columns) if key in hints]
    others = [column for column, key in enumerate(row.columns) if key and key not in hints]
    width = len(names) + len(others)
    has_sentence = any(_SENTENCE.search(row.columns[column]) for column in others)
    if wanted in row.columns and (width == 1 or (row.named(hints) > 1 and not has_sentence)):
        return False
    # Over nothing but single words, it is one more category.
    tags = _cells(below, names[0])
    if wanted not in row.columns and len(names) == 1 and others and tags and all(map(_ONE_WORD.fullmatch, tags)):
        return True
    heads_prompts = any(_mostly(_SENTENCE, below, column) for column in names)
    # In the last row, nothing tells that a sentence is a name.
    has_values = any(_is_like_its_column(row.columns[each], below, each) for each in others) if below else has_sentence
    is_under_table = bool(above) and rows[place - 1].number + 1 == row.first and sum(map(bool, above[-1])) >= width
    if is_under_table:
        if has_values or any(_recurs(row.columns, column, [*above, *below]) for column in (*names, *others)):
            return True
        # One row may be a title. More, or a sentence, may as well be the start of the table.
        first = above[0][0]
        has_title = len(above) == 1 and not (first.endswith((".", "?", "!")) or _OPENS_A_REQUEST.match(first))
        return row.named(hints) == 1 and not (heads_prompts and (wanted in row.columns or has_title))
    if above and width > 1 and not any(len(cells) > 1 for cells in below):
        return True
    return has_values and not heads_prompts


def _cells(rows: Sequence[list[str]], column: int) -> list[str]:
    return [cells[column] for cells in rows if column < len(cells) and cells[column]]


def _mostly(pattern: re.Pattern[str], rows: Sequence[list[str]], column: int) -> bool:
    cells = _cells(rows, column)
    return bool(cells) and 2 * sum(bool(pattern.search(cell)) for cell in cells) >= len(cells)


def _is_like_its_column(cell: str, rows: Sequence[list[str]], column: int) -> bool:
    """A sentence among sentences, or a number among numbers."""
    return any(kind.search(cell) and _mostly(kind, rows, column) for kind in (_SENTENCE, _NUMBER))


def _recurs(cells: list[str], column: int, rows: Sequence[list[str]]) -> bool:
    return cells[column] in _cells(rows, column)


def _check_no_better_header(rows: Sequence[Header], place: int, hints: Collection[str]) -> None:
    """A note such as "Goal, our first test" names a column too."""
    header, wanted = rows[place], next(iter(hints))
    for later, row in enumerate(rows[place + 1 :], place + 1):
        if row.columns == header.columns or len(row.columns) < 2 or not all(map(_PLAIN_NAME.fullmatch, row.columns)):
            continue
        claim, own = ((wanted in each.columns, each.named(hints)) for each in (row, header))
        is_set_apart = rows[later - 1].number + 1 < row.first
        if (claim > own or (claim == own and is_set_apart)) and not _is_data(rows, later, hints):
            cure = "delete the rows above it, or choose the column with `columns` or --column"
            raise UserError(f"{header.unit} {header.number} or {row.number} could be the header; {cure}")


def _is_title(row: Header, following: Header, hints: Collection[str]) -> bool:
    """A one-word title such as "Prompts" looks like a header, and so does a prompt such as "Answer, briefly, why"."""
    if sum(map(bool, row.columns)) > 1 or not following.named(hints):
        return False
    if following.named(hints) > 1 or all(map(_PLAIN_NAME.fullmatch, following.columns)):
        return True
    if next(iter(hints)) in row.columns:
        return False
    raise UserError(
        f"{row.unit} {row.number} or {following.number} could be the header; delete a title, or quote a prompt"
    )
