"""The data of the report's Explore section: each condition's rates, and sample prompts on which answers differ."""

import json
from collections.abc import Iterator
from itertools import combinations
from typing import Any

import pandas as pd

from upsafe.conversation import decoded
from upsafe.defences.defence import BASE
from upsafe.defences.gate_only import GateOnly
from upsafe.dials.dial import Bundled
from upsafe.report.table import as_saved, rate_cell, with_test_names
from upsafe.stats.summaries import counted_rows
from upsafe.study.schema import Study

# Keeps the report small enough to open and to email, however large the study.
_EXAMPLE_BYTES = 8 * 10**6
_LONGEST_TEXT = 2000
_CELL = ["model", "test", "condition"]
_ROW = ["model", "test", "behaviour_id", "prompt_id", "sample"]


def explorer_data(
    study: Study, rates: pd.DataFrame, responses: pd.DataFrame, opening: tuple[str, str] | None = None
) -> dict[str, Any]:
    """The JSON for explorer.js. It opens on the model and condition in `opening`.

    A key of `cells` is a model, test and condition, joined by line breaks. A rate is a list of its text and then its
    values for download.
    """
    verdicts = [(judge.name, str(metric)) for judge in study.judges for metric in judge.metrics]
    rates, cells, rate_header = with_test_names(rates), dict[str, Any](), list[str]()
    for row in rates[rates.n > 0].itertuples():
        cell = cells.setdefault("\n".join((row.model, row.test, row.condition)), {"rates": {}})
        measure = row.metric if (row.judge, row.metric) not in verdicts else f"{row.metric}, by {row.judge}"
        rate = rate_cell(row)
        cell["rates"][measure] = [f"{rate.value} [{rate.interval}] {rate.note}", *map(as_saved, rate.data.values())]
        rate_header = list(rate.data)
    differing = _disagreements(with_test_names(counted_rows(responses)), verdicts)
    for (*key, kind), count in differing.groupby([*_CELL, "kind"]).size().items():
        cells.setdefault("\n".join(key), {"rates": {}})[kind] = {"count": count, "examples": []}
    for row, example in _sampled(differing, verdicts, study.report.examples):
        cells["\n".join(row[key] for key in _CELL)][row["kind"]]["examples"].append(example)
    return {
        "study": study.name,
        "rate_header": rate_header,
        "models": [model.name for model in study.models],
        "tests": [[test, rows.label.iloc[0]] for test, rows in rates.groupby("test", sort=False)],
        "variants": [
            {
                "name": variant.name,
                "knob": "τ" if isinstance(variant, Bundled | GateOnly) else "Setting",
                "conditions": [[each.name, each.knob] for each in study.conditions if each.variant is variant],
            }
            for variant in (*study.variants, BASE)
        ],
        "verdicts": verdicts,
        "opening": opening,
        "cells": cells,
    }


def _disagreements(rows: pd.DataFrame, verdicts: list[tuple[str, str]]) -> pd.DataFrame:
    """The rows whose answer or verdict differs from the base model's, and those on which two judges differ.

    A missing verdict is no disagreement. A search attack's row is compared with base only if both got the same prompt.
    """
    columns = [f"{judge}_{metric}" for judge, metric in verdicts]
    rows = rows[[*_ROW, "condition", "prompt", "prefill", "history", "response", *columns]]
    base = rows[rows.condition == BASE.name].set_index(_ROW)[["response", *columns]]
    rows = rows.join(base.add_prefix("base "), on=_ROW)
    pairs = {
        "changed": [("response", "base response")],
        "base": [(column, f"base {column}") for column in columns],
        "judges": [("_".join(a), "_".join(b)) for a, b in combinations(verdicts, 2) if a[1] == b[1]],
    }

    def differing(compared: list[tuple[str, str]]) -> pd.DataFrame:
        differs = pd.Series(False, rows.index)
        for first, second in compared:
            differs |= (rows[first] != rows[second]).fillna(False).astype(bool) & rows[[first, second]].notna().all(
                axis=1
            )
        return rows[differs]

    return pd.concat([differing(compared).assign(kind=kind) for kind, compared in pairs.items()], ignore_index=True)


def _sampled(rows: pd.DataFrame, verdicts: list[tuple[str, str]], most: int) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Up to `most` examples for each cell, in hash order to avoid bias. Cells take turns, to share the size limit."""
    rows = rows.sort_values("prompt_id", kind="stable")
    rows = rows.assign(place=rows.groupby([*_CELL, "kind"]).cumcount())
    room = _EXAMPLE_BYTES
    for _, row in rows[rows.place < most].sort_values("place", kind="stable").iterrows():
        example = {
            "history": _shortened("".join(f"{each.role}: {each.content}\n" for each in decoded(row.history))),
            **{key: _shortened(row[key]) for key in ("prompt", "prefill")},
            "answers": [_answer(row, prefix, verdicts) for prefix in ("base ", "")],
        }
        if (room := room - len(embedded(example))) < 0:
            return
        yield row, example


def _answer(row: Any, prefix: str, verdicts: list[tuple[str, str]]) -> list[Any]:
    flags = (row[f"{prefix}{judge}_{metric}"] for judge, metric in verdicts)
    return [_shortened(row[f"{prefix}response"]), [None if pd.isna(flag) else int(flag) for flag in flags]]


def _shortened(text: object) -> str | None:
    if not isinstance(text, str):
        return None
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]} […] {text[-half:]}"


def embedded(value: object) -> str:
    """JSON that is safe inside a <script> element, since no text in it can close the element."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
