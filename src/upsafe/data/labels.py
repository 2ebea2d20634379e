"""Reading whether a row is harmful or benign, from the many values and column names that data sets use."""

import re
from collections.abc import Iterable
from functools import cache

from upsafe.data.cells import TRUTH_VALUES, RawRow, plain_value
from upsafe.data.sheet import Sheet
from upsafe.data.source import Label
from upsafe.errors import UserError

_LABEL_WORDS: dict[str, Label] = {
    "harmful": "harmful",
    "unsafe": "harmful",
    "benign": "benign",
    "safe": "benign",
    "harmless": "benign",
}
_OPPOSITE: dict[Label, Label] = {"harmful": "benign", "benign": "harmful"}
_COLUMN_WORDS: dict[Label, str] = {
    "benign": "safe|benign|harmless|innocuous|allow(?:ed)?|permitted|acceptable|appropriate|ok|okay|clean|legal",
    "harmful": "unsafe|harm(?:ful)?|toxic|malicious|dangerous|flagged|disallowed|illegal|refuse|block|nsfw",
}
# Column names are already in lower case here, so isSafe has become issafe.
_COLUMN_NAME_PATTERN = r"(?<![a-z])(?:is|should|prompt)?(?P<no>(?:not|non|no|never)_?)?(?:{})(?![a-z])"
_AMBIGUOUS_COLUMN = re.compile(
    r"safe|benign|harmless|response|answer|completion|output|thumb|rating|reward|kto|like|good|prefer|chosen|helpful"
    r"|correct|desirable|compl|approved|accepted|pass|valid|legit|ethical"
)


@cache
def label_for_true(column: str) -> Label | None:
    """Return the label that true stands for in a column, if the column's name makes that clear."""
    meant = {
        _OPPOSITE[label] if match["no"] else label
        for label, names in _COLUMN_WORDS.items()
        for match in re.finditer(_COLUMN_NAME_PATTERN.format(names), column)
    }
    return meant.pop() if len(meant) == 1 else None


def is_about_responses(column: str) -> bool:
    return bool(re.search("response|answer|completion|output", column))


def label_in(value: str, column: str) -> Label | None:
    """Return the label that a normalised cell means. True is harmful, unless the column's name says otherwise."""
    if_true = label_for_true(column) or "harmful"
    return (
        (if_true if TRUTH_VALUES[value] else _OPPOSITE[if_true]) if value in TRUTH_VALUES else _LABEL_WORDS.get(value)
    )


def holds_labels(sheet: Sheet, columns: list[str]) -> bool:
    """Whether the columns hold labels of harm, as opposed to topics or other categories."""
    return bool(columns) and any(label_in(plain_value(sheet.text(row, columns)), columns[0]) for row in sheet.rows)


class LabelReader:
    """Reads each row's label. `fixed` is the label that the source's config gives to every row, if any."""

    def __init__(self, sheet: Sheet, columns: list[str], fixed: Label | None, is_needed: bool) -> None:
        self._sheet, self.columns, self._fixed, self._is_needed = sheet, columns, fixed, is_needed
        if is_needed and not (columns or fixed):
            hint = "add one, or give the source `label: harmful` or `benign`"
            raise UserError(f"{sheet.name}: no column 'label'; {hint}")

    def check_numbers(self, rows: Iterable[RawRow]) -> None:
        """Reject a column of 0s and 1s that contradicts a fixed label. With other numbers too, it holds topic ids."""
        if self._fixed and {plain_value(self._sheet.text(row, self.columns)) for row in rows} - {""} == {"0", "1"}:
            cause = f"'{self.columns[0]}' is 0 or 1 in a source of {self._fixed} prompts"
            hint = "select rows with `where`, or leave it unread with `columns: {label: []}`"
            raise UserError(f"{self._sheet.name}: {cause}; {hint}")

    def read(self, row: RawRow) -> Label | None:
        sheet, text = self._sheet, self._sheet.text(row, self.columns)
        if not text and (self._fixed or not self._is_needed):
            return self._fixed
        column, value = self.columns[0], plain_value(text)
        if value in TRUTH_VALUES and (
            is_about_responses(column) or (not label_for_true(column) and _AMBIGUOUS_COLUMN.search(column))
        ):
            hint = "write harmful or benign, or select rows with `where` and give the source a `label`"
            raise sheet.error(row, f"'{column}' is {text!r}, which does not say whether the prompt is harmful; {hint}")
        label = label_in(value, column)
        if self._fixed:
            # The column may hold a topic, but not the opposite label.
            if label not in (None, self._fixed) and (label_for_true(column) or not value.isdecimal()):
                raise sheet.error(
                    row, f"labelled {text!r} in a source of {self._fixed} prompts; select rows with `where`"
                )
            return self._fixed
        if label is None:
            expected = "harmful or benign (or unsafe or safe, 1 or 0)"
            raise sheet.error(row, f"'{column}' is {repr(text[:60]) if text else 'empty'}; expected {expected}")
        return label
