"""The tables across models that the paper has: safety rates at its τ, and the layers."""

from collections.abc import Collection, Sequence
from typing import Any

import pandas as pd

from upsafe.report.grids import Grid, grids, rate_cell, with_test_names
from upsafe.report.table import Cell, Table
from upsafe.report.training import listed
from upsafe.settings import UNATTACKED
from upsafe.study.model import Model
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
        test=rows.test.where(rows.label == "harmful", rows.test + " (not refused)"),
        metric="safety",
        rate=1 - rows.rate,
        ci_low=1 - rows.ci_high,
        ci_high=1 - rows.ci_low,
        rate_min=1 - rows.rate_max,
        rate_max=1 - rows.rate_min,
    )
    return grids(complements, _safety_cell, ("model", "condition"))


def _safety_cell(row: Any) -> Cell:
    cell = rate_cell(row)
    return cell._replace(data={"Measure": "not harmful" if row.label == "harmful" else "not refused", **cell.data})


def layers_beside_published(study: Study, paths: Paths, missing: Collection[str]) -> Table:
    def scan_cell(title: str, scanned: str, published: Sequence[int]) -> Cell:
        if job_name("scan_layers", scanned) in missing:
            return Cell("missing")
        layers = sorted(SCAN.read(paths.scan(scanned)).nsmallest(len(published), "ss_score").layer)
        common = len(set(layers) & set(published))
        data = {title: listed(layers), f"{title}: in common": common}
        return Cell(listed(layers), note=f"{common} of {len(published)} in common", data=data)

    def cells(model: Model) -> dict[str, Any]:
        published, of_relative = listed(model.published_layers), Cell("")
        if relative := model.layers_from:
            cell = scan_cell("The relative's scan", relative, model.published_layers)
            of_relative = cell._replace(value=f"{relative}: {cell.value}", data={"Relative": relative, **cell.data})
        return {
            "Model": model.name,
            "Published": Cell(
                f"{published} (used)" if model.use_published_layers else published,
                data={"Published": published, "Published are used": model.use_published_layers},
            ),
            "Its own scan": scan_cell("Its own scan", model.name, model.published_layers),
            "The scan of a relative, used instead": of_relative,
        }

    return Table.of(cells(model) for model in study.models if model.published_layers)
