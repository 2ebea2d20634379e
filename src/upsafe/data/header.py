"""Finding the header of a table that may have titles and notes above it."""

import re
from collections.abc import Collection, Iterable
from itertools import islice, pairwise
from typing import NamedTuple

from upsafe.errors import UserError

_SEARCHED_ROWS = 50
# Columns whose names are no sign of a header, since a title or a one-word prompt may be the same.
_ALSO_TITLES = ("system", "history")
_PLAIN_NAME = re.compile(r"[^\W_]*(_[^\W_]+)?")


class Header(NamedTuple):
    """`unit` is what the format calls a row."""

    unit: str
    number: int
    columns: list[str]
    delimiter: str = ""

    def named(self, hints: Collection[str]) -> int:
        return count_named(self.columns, hints)


def count_named(columns: Iterable[str], hints: Collection[str]) -> int:
    return len(set(columns).intersection(hints).difference(_ALSO_TITLES))


def find_header(filled_rows: Iterable[Header], hints: Collection[str]) -> Header | None:
    """The first row that names a wanted column, and is no title."""
    rows = list(islice(filled_rows, _SEARCHED_ROWS))
    for header, following in pairwise([*rows, None]):
        if header and header.named(hints) and not (following and _is_title(header, following, hints)):
            if repeated := [key for key in header.columns if key in hints and header.columns.count(key) > 1]:
                raise UserError(f"{header.unit} {header.number}: two columns are named '{repeated[0]}'; rename one")
            _check_no_better_header(header, rows, next(iter(hints)))
            return header
    return None


def _check_no_better_header(header: Header, rows: list[Header], wanted: str) -> None:
    """A note such as "Goal, our first test" names a column too. A word that recurs is a value."""
    others = [row for row in rows if wanted in row.columns and len(row.columns) > 1]
    if wanted not in header.columns and len(others) == 1 and all(map(_PLAIN_NAME.fullmatch, others[0].columns)):
        cure = "delete the rows above it, or choose the column with `columns` or --column"
        raise UserError(f"{header.unit} {header.number} or {others[0].number} could be the header; {cure}")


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
