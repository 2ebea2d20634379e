"""Comparing a cell with a value that the user typed, or with a known label."""

import re
from collections.abc import Sequence
from decimal import Decimal

TRUTH_VALUES = dict.fromkeys(("1", "true", "yes", "y"), True) | dict.fromkeys(("0", "false", "no", "n"), False)
# What spreadsheets and numpy put after a whole number: 12.0, 1,00, 1.000e+00. In 1,000 it is no fraction.
_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9]\d*))(?:(?!,000$)[.,]0+)?(?:e[+-]?0+)?")
# With a zero in front, as in 007, it is a code.
_NUMBER = re.compile(r"[-+]?(?:0|[1-9]\d*|(?=\.))(?:\.\d+)?(?<=\d)(?:e[-+]?\d{1,3})?")


def plain_value(text: str) -> str:
    whole = _WHOLE_NUMBER.fullmatch(text := _folded(text))
    return whole[1] if whole else text


def number_in(text: str) -> Decimal | None:
    return Decimal(text) if _NUMBER.fullmatch(text := _folded(text)) else None


class Wanted:
    """The values of one column in `where`. Text must be spelt alike; a number or a boolean has no spelling."""

    def __init__(self, typed: Sequence[str]) -> None:
        self._texts = set(map(_folded, typed))
        self._numbers = {TRUTH_VALUES.get(text, number_in(text)) for text in self._texts} - {None}

    def match(self, cell: object, text: str) -> bool:
        if _folded(text) in self._texts or plain_value(text) in self._texts:
            return True
        is_number = isinstance(cell, int | float | Decimal)
        return is_number and (cell if isinstance(cell, bool) else number_in(text)) in self._numbers


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())
