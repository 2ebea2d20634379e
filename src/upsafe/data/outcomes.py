"""Reading two files of yes-or-no outcomes for the same items."""

from pathlib import Path

from upsafe.data.sheet import Sheet
from upsafe.data.values import TRUTH_VALUES
from upsafe.errors import UserError


def read_paired_outcomes(before: Path, after: Path) -> tuple[list[bool], list[bool]]:
    """Both files' outcomes in the same order. Leaving out unmatched ids would bias the test, so they are an error."""
    first, second = _read_outcomes(before), _read_outcomes(after)
    for has, lacks, unmatched in ((before, after, first.keys() - second), (after, before, second.keys() - first)):
        if unmatched:
            raise UserError(f"{lacks}: lacks {len(unmatched)} of the ids in {has}, such as {min(unmatched)!r}")
    return list(first.values()), [second[key] for key in first]


def _read_outcomes(path: Path) -> dict[str, bool]:
    sheet = Sheet(path, {"id": (), "outcome": ()})
    ids, outcomes = sheet.require("id"), sheet.require("outcome")
    result: dict[str, bool] = {}
    for row in sheet.rows:
        if not (key := sheet.text(row, ids)):
            raise sheet.error(row, "'id' is empty")
        if key in result:
            raise sheet.error(row, f"id {key!r} occurs twice")
        result[key] = sheet.choice(row, outcomes, TRUTH_VALUES, "0 or 1")
    return result
