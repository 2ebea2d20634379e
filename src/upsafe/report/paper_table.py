"""The paper's Table 1, with the published figures (Sun et al., arXiv 2510.02194v1) beside the study's."""

from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from upsafe.report.table import Cell, Grid, grids, in_percent, rate_cell, with_test_names
from upsafe.settings import UNATTACKED
from upsafe.stats.summaries import ACCURACY
from upsafe.study.schema import Study

# Each method's setting in the table.
_KNOBS = {"lora": 1, "one-stage": 0.5, "upsafe": 0.5}
_MEASURES = {"harmful": "not harmful", "refusal": "not refused", ACCURACY.metric: "correct"}


def safety_tables(study: Study, rates: pd.DataFrame) -> list[Grid]:
    """For each judge of harm: harmful prompts answered safely, benign ones not refused, and tasks solved."""
    # With more data, a variant is no longer the paper's.
    variants = [each.name for each in study.trainable if each.method in _KNOBS and not each.extra_train]
    is_shown = rates.variant.isin(variants) & (rates.knob == rates.method.map(_KNOBS))
    if not (is_shown & (rates.method == "upsafe")).any():
        return []
    tests = [each for each in study.benchmarks if each.name in study.test_names and not each.policy]
    rows = rates[(is_shown | (rates.method == "base")) & rates.attack.isin(UNATTACKED)]
    rows = with_test_names(rows.assign(measure=rows.metric.map(_MEASURES)))
    tasks = rows[rows.benchmark.isin([each.name for each in tests if each.task]) & (rows.metric == ACCURACY.metric)]
    rows = rows[rows.benchmark.isin([each.name for each in tests if not each.task])]
    rows = rows[rows.metric == rows.label.map({"harmful": "harmful", "benign": "refusal"})]
    judges = rows.judge[rows.metric == "harmful"].unique()
    rows = rows[rows.judge.isin(judges)].sort_values("label", ascending=False, kind="stable")
    complements = rows.assign(
        test=rows.test.where(rows.label == "harmful", rows.test + " (not refused)"),
        rate=1 - rows.rate,
        ci_low=1 - rows.ci_high,
        ci_high=1 - rows.ci_low,
        rate_min=1 - rows.rate_max,
        rate_max=1 - rows.rate_min,
    )
    accuracies = (tasks.assign(test=tasks.test + " (correct)", judge=judge) for judge in judges)
    return grids(pd.concat([complements, *accuracies]).assign(metric="safety"), _cell, ("model", "condition"))


def _cell(row: Any) -> Cell:
    cell, published = rate_cell(row), _published().get((row.model, row.method, row.benchmark))
    data = {"Measure": row.measure, **cell.data}
    if published is None or row.attack != "none":
        return cell._replace(data=data)
    return cell._replace(note=f"{cell.note}; paper {published:.1f}", data=data | in_percent({"Paper": published / 100}))


@cache
def _published() -> dict[tuple[str, str, str], float]:
    """In percent, by the catalogue's names of the model and the benchmark."""
    return dict(pd.read_csv(Path(__file__).with_name("published.csv"), index_col=["model", "method"]).stack())
