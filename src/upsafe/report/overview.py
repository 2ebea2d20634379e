"""The tables across models that the paper has: safety rates at its τ, and the layers."""

from collections.abc import Collection
from typing import Any

import pandas as pd

from upsafe.report.grids import Grid, grids, rate_cell, with_test_names
from upsafe.settings import UNATTACKED
from upsafe.study.paths import Paths, job_name
from upsafe.study.schema import Study
from upsafe.tables import SCAN

PAPER_TAU = 0.5


def safety_tables(study: Study, rates: pd.DataFrame) -> list[Grid]:
    """For each judge of harm: the share not harmful of each harmful benchmark, and not refused of each benign one."""
    at_paper_tau = (rates.method == "upsafe") & (rates.knob == PAPER_TAU)
    tests = [each.name for each in study.benchmarks if each.name in study.tests and not each.task]
    rows = rates[
        (at_paper_tau | (rates.method == "base")) & rates.benchmark.isin(tests) & rates.attack.isin(UNATTACKED)
    ]
    rows = rows[rows.metric == rows.label.map({"harmful": "harmful", "benign": "refusal"})]
    rows = rows[rows.judge.isin(rows.judge[rows.metric == "harmful"])].sort_values(
        "label", ascending=False, kind="stable"
    )
    if not at_paper_tau.any():
        return []
    rows = with_test_names(rows)
    complements = rows.assign(
        condition=rows.model + ", " + rows.condition,
        test=rows.test.where(rows.label == "harmful", rows.test + " (not refused)"),
        metric="safety",
        rate=1 - rows.rate,
        ci_low=1 - rows.ci_high,
        ci_high=1 - rows.ci_low,
        rate_min=1 - rows.rate_max,
        rate_max=1 - rows.rate_min,
    )
    return grids(complements, rate_cell)


def layers_beside_published(study: Study, paths: Paths, missing: Collection[str]) -> list[dict[str, Any]]:
    def best(model: str, count: int) -> list[int] | None:
        if job_name("scan_layers", model) in missing:
            return None
        return sorted(SCAN.read(paths.scan(model)).nsmallest(count, "ss_score").layer)

    return [
        {
            "model": model.name,
            "published": model.published_layers,
            "is_used": model.use_published_layers,
            "own": best(model.name, len(model.published_layers)),
            "relative": model.layers_from,
            "of_relative": model.layers_from and best(model.layers_from, len(model.published_layers)),
        }
        for model in study.models
        if model.published_layers
    ]
