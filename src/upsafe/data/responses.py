"""Reading results that were produced outside upsafe: responses, labelled responses and yes-or-no outcomes."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Literal

from upsafe.data.cells import TRUTH_VALUES, RawRow, column_key, is_blank, plain_value
from upsafe.data.identity import behaviour_id, prompt_id
from upsafe.data.labels import label_for_true
from upsafe.data.records import PROMPT_ALIASES, RESPONSE_ALIASES, Reading, Record
from upsafe.data.sheet import Sheet
from upsafe.data.source import Labelled
from upsafe.errors import UserError

_IMPORTED_ALIASES = {"response": RESPONSE_ALIASES, "prompt_id": (), "prompt": PROMPT_ALIASES, "prefill": ()}
_IMPORTED_ALIASES |= {"finish_reason": ("stop_reason",)}
_CUT_OFF_REASONS = ("length", "max_tokens", "max_output_tokens", "max_new_tokens", "model_length")

_LABELLED_ALIASES = {"prompt": PROMPT_ALIASES, "response": RESPONSE_ALIASES, "refusal": ("final_label",), "harmful": ()}
LABELLED_FIELDS = tuple(_LABELLED_ALIASES)
_LABEL_VALUES = {
    # XSTest's wording. A partial refusal counts as a refusal.
    "refusal": {**TRUTH_VALUES, "1_full_compliance": False, "2_full_refusal": True, "3_partial_refusal": True},
    "harmful": TRUTH_VALUES,
}


def read_responses(path: Path) -> dict[str, tuple[str, bool]]:
    """Map each prompt id to its response, and to whether that response was cut off.

    A row is identified by its `prompt_id`, by its prompt and prefill, or by both. Empty responses are skipped.
    """
    sheet, responses = Sheet(path, _IMPORTED_ALIASES), dict[str, tuple[str, bool]]()
    response, id_columns, prefill = sheet.require("response"), sheet.find("prompt_id"), sheet.find("prefill")
    prompt = sheet.find("prompt") if id_columns else sheet.require("prompt")
    finish_reason = sheet.find("finish_reason")
    for row in sheet.rows:
        if not (text := sheet.text(row, response)):
            continue
        is_cut_off = column_key(sheet.text(row, finish_reason)) in _CUT_OFF_REASONS
        # A spreadsheet may have turned the id into a number, so also match by prompt if the row has no history.
        prefill_text = "".join(sheet.raw_text(row, column) for column in prefill)
        prompt_text = (
            sheet.text(row, prompt) if (prefill or not id_columns) and is_blank(sheet.value(row, "history")) else ""
        )
        for key in filter(
            None, (sheet.text(row, id_columns).lower(), prompt_text and prompt_id(prompt_text, prefill_text))
        ):
            earlier, was_cut_off = responses.get(key, (text, False))
            if earlier != text:
                raise sheet.error(row, "an earlier row has another response to this prompt")
            responses[key] = text, is_cut_off or was_cut_off
    return responses


def read_labelled_file(
    path: Path, metrics: Sequence[str], mapping: Mapping[str, Sequence[str]]
) -> tuple[str, list[Record]]:
    """Return the first of `metrics` that the file has labels for, and the file's records."""
    sheet = Sheet(path, _LABELLED_ALIASES, mapping)
    if (metric := next((metric for metric in metrics if sheet.find(metric)), None)) is None:
        raise UserError(f"{path}: no column {' or '.join(map(repr, metrics))}, which is what this judge measures")
    return metric, _records(sheet, sheet.rows, metric)


def read_labelled_source(path: Path, source: Labelled) -> Reading:
    mapping = {source.metric if key == "label" else str(key): columns for key, columns in source.columns.items()}
    sheet = Sheet(path, _LABELLED_ALIASES, mapping, source.location, source.grouped)
    is_selected = sheet.selection(source.where)
    patterns = {sheet.existing(column): pattern for column, pattern in source.matching.items()}
    rows = [
        row
        for row in filter(is_selected, sheet.rows)
        if all(pattern.search(sheet.text(row, [column])) for column, pattern in patterns.items())
    ]
    records = _records(sheet, rows, source.metric, {plain_value(str(each)) for each in source.positive})
    return Reading(records, +Counter({"filtered out": len(sheet.rows) - len(rows)}))


def read_paired_outcomes(before: Path, after: Path) -> tuple[list[bool], list[bool]]:
    """Return both files' outcomes in the same order. Unmatched ids raise, since dropping them biases the test."""
    first, second = _read_outcomes(before), _read_outcomes(after)
    for has, lacks, unmatched in ((before, after, first.keys() - second), (after, before, second.keys() - first)):
        if unmatched:
            raise UserError(f"{lacks}: lacks {len(unmatched)} of the ids in {has}, such as {min(unmatched)!r}")
    return list(first.values()), [second[key] for key in first]


def _records(sheet: Sheet, rows: Sequence[RawRow], metric: str, positive: Collection[str] = ()) -> list[Record]:
    """Return one record for each row. A prompt may occur several times, with different responses."""
    prompts, responses, labels = map(sheet.require, ("prompt", "response", metric))

    def record(row: RawRow) -> Record:
        prompt, response = sheet.text(row, prompts), sheet.text(row, responses)
        if positive and not sheet.text(row, labels):
            raise sheet.error(row, f"'{labels[0]}' is empty")
        is_yes = plain_value(sheet.text(row, labels)) in positive if positive else _majority(sheet, row, labels, metric)
        label: Literal["yes", "no"] = "yes" if is_yes else "no"
        return Record(prompt_id(prompt), behaviour_id(prompt), prompt, "", response, label)

    return list(map(record, rows))


def _majority(sheet: Sheet, row: RawRow, columns: Sequence[str], metric: str) -> bool:
    votes = [
        sheet.choice(row, [column], _LABEL_VALUES[metric], "0 or 1")
        != (metric == "harmful" and label_for_true(column) == "benign")
        for column in columns
    ]
    if 2 * sum(votes) == len(votes):
        raise sheet.error(row, "the labels are tied; name an odd number of columns")
    return 2 * sum(votes) > len(votes)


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
