"""The HTML report: one file that loads nothing, runs nothing, and holds no prompt or response."""

import base64
from typing import Any

import jinja2
import pandas as pd
import yaml

from upsafe.defences.upsafe import Upsafe
from upsafe.report import charts
from upsafe.report.cautions import cautions
from upsafe.report.grids import SIGNIFICANCE, comparison_cell, grids, rate_cell, with_test_names
from upsafe.study.paths import Paths
from upsafe.study.plan import trainer
from upsafe.study.schema import Study
from upsafe.tables import LOSSES, ROUTING, SCAN, read_csv, responses_table


def render(study: Study, paths: Paths, manifest: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("upsafe.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"data_uri": _data_uri, "decimal": _decimal}
    tables = {name: read_csv(paths.table(f"{name}.csv")) for name in ("rates", "comparisons", "agreement")}
    tables["responses"] = responses_table(judge.name for judge in study.judges).read(paths.table("responses.parquet"))
    return environment.get_template("report.html").render(
        study=study,
        manifest=manifest,
        config=yaml.safe_dump(manifest["config"], sort_keys=False, allow_unicode=True),
        significance=SIGNIFICANCE,
        models=[
            _model(study, paths, model.name, **{name: rows[rows.model == model.name] for name, rows in tables.items()})
            for model in study.models
        ],
    )


def _model(
    study: Study,
    paths: Paths,
    name: str,
    rates: pd.DataFrame,
    comparisons: pd.DataFrame,
    agreement: pd.DataFrame,
    responses: pd.DataFrame,
) -> dict[str, Any]:
    rates, scores = with_test_names(rates), SCAN.read(paths.scan(name))
    refusals = rates[rates.metric == "refusal"]
    dials = [_dial(study, paths, name, dial, scores) for dial in study.dials]
    marked = {f"scanned: {_listed(dial['scanned'])}": dial["scanned"] for dial in dials}
    marked |= {f"pinned: {_listed(dial['pinned'])}": dial["pinned"] for dial in dials if dial["pinned"]}
    return {
        "name": name,
        "cautions": list(cautions(study, responses)),
        "along_tau": charts.refusal_along_tau(refusals),
        "trade_off": charts.trade_off(refusals),
        "rates": grids(rates, rate_cell),
        "comparisons": grids(with_test_names(comparisons), comparison_cell),
        "agreement": agreement.to_dict("records"),
        "benchmarks": _benchmarks(responses),
        "scan": charts.scan_scores(scores, marked),
        "dials": dials,
    }


def _dial(study: Study, paths: Paths, model: str, dial: Upsafe, scores: pd.DataFrame) -> dict[str, Any]:
    stages = (paths.trained(rule, model, trainer(study, rule, dial.name)) for rule in ("train_experts", "train_router"))
    return {
        "name": dial.name,
        "scanned": dial.scanned_layers(scores.ss_score.tolist()),
        "pinned": dial.layers,
        "losses": charts.loss_curves(*(LOSSES.read(stage.losses) for stage in stages)),
        "shares": charts.safety_shares(ROUTING.read(paths.routing(model, dial.name))),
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


def _listed(layers: list[int]) -> str:
    return ", ".join(map(str, layers))


def _data_uri(svg: str) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"


def _decimal(value: float) -> str:
    return "undefined" if pd.isna(value) else f"{value:.2f}".replace("-", "−")
