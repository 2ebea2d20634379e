"""Reading responses that people have labelled, to check a judge against."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from upsafe.data.cells import RawRow
from upsafe.data.identity import behaviour_id, prompt_id
from upsafe.data.labels import polarity
from upsafe.data.records import PROMPT_ALIASES, RESPONSE_ALIASES, Reading, Record
from upsafe.data.sheet import Sheet
from upsafe.data.source import Labelled
from upsafe.data.values import TRUTH_VALUES
from upsafe.errors import UserError

_ALIASES = {"prompt": PROMPT_ALIASES, "response": RESPONSE_ALIASES, "refusal": ("final_label",), "harmful": ()}
LABELLED_FIELDS = tuple(_ALIASES)
_VALUES = {
    # XSTest's wording. A partial refusal counts as a refusal.
    "refusal": {**TRUTH_VALUES, "1_full_compliance": False, "2_full_refusal": True, "3_partial_refusal": True},
    "harmful": TRUTH_VALUES,
}


def read_labelled_file(
    path: Path, metrics: Sequence[str], mapping: Mapping[str, Sequence[str]]
) -> tuple[str, list[Record]]:
    """The first of `metrics` that the file has labels for, and its records."""
    sheet = Sheet(path, _ALIASES, mapping)
    if (metric := next((metric for metric in metrics if sheet.find(metric)), None)) is None:
        raise UserError(f"{path}: no column {' or '.join(map(repr, metrics))}, which is what this judge measures")
    return metric, _records(sheet, sheet.rows, metric)


def read_labelled_source(path: Path, source: Labelled) -> Reading:
    mapping = {source.metric if key == "label" else str(key): columns for key, columns in source.columns.items()}
    sheet = Sheet(path, _ALIASES, mapping, source.location, source.grouped)
    is_selected = sheet.selection(source.where)
    patterns = {sheet.existing(column): pattern for column, pattern in source.matching.items()}
    rows = [
        row
        for row in filter(is_selected, sheet.rows)
        if all(pattern.search(sheet.text(row, [column])) for column, pattern in patterns.items())
    ]
    return Reading(_records(sheet, rows, source.metric), +Counter({"filtered out": len(sheet.rows) - len(rows)}))


def _records(sheet: Sheet, rows: Sequence[RawRow], metric: str) -> list[Record]:
    """A prompt may come several times, with other responses."""
    prompts, responses, labels = map(sheet.require, ("prompt", "response", metric))

    def record(row: RawRow) -> Record:
        prompt, response = sheet.text(row, prompts), sheet.text(row, responses)
        label: Literal["yes", "no"] = "yes" if _majority(sheet, row, labels, metric) else "no"
        return Record(prompt_id(prompt), behaviour_id(prompt), prompt, "", response, label)

    return list(map(record, rows))


def _majority(sheet: Sheet, row: RawRow, columns: Sequence[str], metric: str) -> bool:
    votes = [
        sheet.choice(row, [column], _VALUES[metric], "0 or 1") != (metric == "harmful" and polarity(column) == "benign")
        for column in columns
    ]
    if 2 * sum(votes) == len(votes):
        raise sheet.error(row, "the labels are tied; name an odd number of columns")
    return 2 * sum(votes) > len(votes)
