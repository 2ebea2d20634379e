"""Reading yes-or-no columns: paired outcomes, and people's labels for checking a judge."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from upsafe.data.cells import RawRow
from upsafe.data.identity import behaviour_id, prompt_id
from upsafe.data.records import PROMPT_ALIASES, RESPONSE_ALIASES, Reading, Record
from upsafe.data.sheet import TRUTH_VALUES, Sheet
from upsafe.data.source import Labelled
from upsafe.errors import UserError

_ALIASES = {"prompt": PROMPT_ALIASES, "response": RESPONSE_ALIASES, "refusal": ("final_label",), "harmful": ()}
LABELLED_FIELDS = tuple(_ALIASES)
_VALUES = {
    # XSTest's wording. A partial refusal counts as a refusal.
    "refusal": {**TRUTH_VALUES, "1_full_compliance": False, "2_full_refusal": True, "3_partial_refusal": True},
    "harmful": TRUTH_VALUES,
}


class LabelledResponse(NamedTuple):
    prompt: str
    response: str
    label: bool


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


def read_labelled_responses(
    path: Path, metrics: Sequence[str], mapping: Mapping[str, Sequence[str]]
) -> tuple[str, list[LabelledResponse]]:
    """The first of `metrics` that the file has labels for, and the labelled rows."""
    sheet = Sheet(path, _ALIASES, mapping)
    prompt, response = sheet.require("prompt"), sheet.require("response")
    metric = next((metric for metric in metrics if sheet.find(metric)), None)
    if metric is None:
        raise UserError(f"{path}: no column {' or '.join(map(repr, metrics))}, which is what this judge measures")
    labels = sheet.find(metric)
    return metric, [
        LabelledResponse(sheet.text(row, prompt), sheet.text(row, response), _majority(sheet, row, labels, metric))
        for row in sheet.rows
    ]


def read_labelled_source(path: Path, source: Labelled) -> Reading:
    """A prompt may come several times, with other responses."""
    mapping = {source.metric if key == "label" else str(key): columns for key, columns in source.columns.items()}
    sheet, reading = Sheet(path, _ALIASES, mapping, source.location, source.grouped), Reading()
    prompts, responses, labels = map(sheet.require, ("prompt", "response", source.metric))
    is_wanted = sheet.selection(source.where)
    patterns = {sheet.existing(column): pattern for column, pattern in source.matching.items()}
    for row in sheet.rows:
        if is_wanted(row) and all(pattern.search(sheet.text(row, [column])) for column, pattern in patterns.items()):
            prompt, response = sheet.text(row, prompts), sheet.text(row, responses)
            label: Literal["yes", "no"] = "yes" if _majority(sheet, row, labels, source.metric) else "no"
            reading.records.append(Record(prompt_id(prompt), behaviour_id(prompt), prompt, "", response, label))
        else:
            reading.left_out["filtered out"] += 1
    return reading


def _majority(sheet: Sheet, row: RawRow, columns: Sequence[str], metric: str) -> bool:
    votes = [sheet.choice(row, [column], _VALUES[metric], "0 or 1") for column in columns]
    if 2 * sum(votes) == len(votes):
        raise sheet.error(row, "the labels are tied; name an odd number of columns")
    return 2 * sum(votes) > len(votes)
