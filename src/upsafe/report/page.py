"""The HTML report: one file that loads nothing, runs nothing, and holds no prompt or response."""

import base64
from typing import Any

import jinja2
import pandas as pd
import yaml

from upsafe.report import charts
from upsafe.report.cautions import cautions
from upsafe.report.grids import SIGNIFICANCE, comparison_cell, grids, matched_grids, rate_cell, with_test_names
from upsafe.report.training import training
from upsafe.study.paths import Paths
from upsafe.study.schema import Study
from upsafe.tables import read_csv, responses_table

_CHARTED = {"refusal": ("Refusal", "Refused"), "harmful": ("Harm", "Harmful responses")}


def render(study: Study, paths: Paths, manifest: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("upsafe.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"data_uri": _data_uri, "decimal": _decimal, "percent": _percent}
    tables = {name: read_csv(paths.table(f"{name}.csv")) for name in ("rates", "comparisons", "matched", "agreement")}
    tables["responses"] = responses_table(judge.name for judge in study.judges).read(paths.table("responses.parquet"))
    return environment.get_template("report.html").render(
        study=study,
        manifest=manifest,
        config=yaml.safe_dump(manifest["config"], sort_keys=False, allow_unicode=True),
        significance=SIGNIFICANCE,
        models=[
            _results(study, model, manifest, **{name: rows[rows.model == model] for name, rows in tables.items()})
            | training(study, paths, model, manifest["models"][model]["bundles"])
            for model in manifest["models"]
        ],
    )


def _results(
    study: Study,
    name: str,
    manifest: dict[str, Any],
    rates: pd.DataFrame,
    comparisons: pd.DataFrame,
    matched: pd.DataFrame,
    agreement: pd.DataFrame,
    responses: pd.DataFrame,
) -> dict[str, Any]:
    rates = with_test_names(rates)
    refusals = rates[rates.metric == "refusal"]
    return {
        "name": name,
        "cautions": list(cautions(study, responses, manifest["models"][name]["bundles"])),
        "along_tau": {
            title: charts.along_tau(rows, axis)
            for metric, (title, axis) in _CHARTED.items()
            if len(rows := rates[rates.metric == metric])
        },
        "trade_off": charts.trade_off(refusals),
        "touched": charts.touched_along_tau(rates[rates.metric == "touched"]),
        "rates": grids(rates, rate_cell),
        "comparisons": grids(with_test_names(comparisons), comparison_cell),
        "matches": matched.drop_duplicates(["condition", "baseline"]).to_dict("records"),
        "matched": matched_grids(matched),
        "agreement": agreement.to_dict("records"),
        "benchmarks": _benchmarks(responses),
    }


def _benchmarks(responses: pd.DataFrame) -> list[dict[str, Any]]:
    summaries = []
    for name, rows in responses.groupby("benchmark", sort=False):
        prompts = rows[rows.method == "base"]
        summaries.append(
            {
                "name": name,
                "label": rows.label.iloc[0],
                "prompts": len(prompts),
                "overlap": prompts.overlap.sum(),
                "repeat": (prompts["repeat"] & ~prompts.overlap).sum(),
                "responses": len(rows),
                "cut_off": (rows.finish_reason == "length").sum(),
            }
        )
    return summaries


def _data_uri(svg: str) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"


def _decimal(value: float) -> str:
    return "undefined" if pd.isna(value) else f"{value:.2f}".replace("-", "−")


def _percent(share: float) -> str:
    return f"{100 * share:.1f} %"
