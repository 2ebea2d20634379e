"""The HTML report: one file that loads nothing, and runs no script but its own."""

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2
import pandas as pd
import yaml

from upsafe.defences.controls import BASE_AGAIN
from upsafe.files import read_json
from upsafe.report import charts, result_tables
from upsafe.report import manifest as provenance
from upsafe.report.cautions import cautions, of_contexts
from upsafe.report.explorer import embedded, explorer_data
from upsafe.report.grids import (
    bounded,
    by_benchmark,
    comparison_cell,
    grids,
    pair_grids,
    points,
    rate_cell,
    utility_cell,
    with_test_names,
)
from upsafe.report.overview import layers_beside_published, safety_tables
from upsafe.report.result_tables import cost_table, defences_against_attacks, strongest_effects
from upsafe.report.summary import summary
from upsafe.report.table import FileNames
from upsafe.report.training import fitted_baselines, further_training, training
from upsafe.settings import UNATTACKED
from upsafe.stats.paired import SIGNIFICANCE
from upsafe.stats.summaries import counted_rows
from upsafe.study.paths import STATISTICS, Paths, job_name
from upsafe.study.schema import Study
from upsafe.tables import COSTS, read_csv, responses_table

_SCRIPTS = ("downloads.js", "explorer.js")
_CHARTED = {"refusal": ("Refusal", "Refused"), "harmful": ("Harm", "Harmful responses")}


def render(
    study: Study,
    paths: Paths,
    tables_at: Paths | None,
    manifest: dict[str, Any] | None = None,
    missing: Sequence[str] = (),
) -> str:
    """A partial report has no manifest, and the names of the jobs that are missing."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("upsafe.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"bounded": bounded, "data_uri": _data_uri, "embedded": embedded, "points": points}
    environment.globals |= {"file_name": FileNames(study.name).new, "missing": missing}
    tables = _read_tables(study, tables_at) if tables_at else {}
    is_validated = study.validated and "tabulate_judges" not in missing
    validation = read_csv(paths.table("judges.csv")) if is_validated else pd.DataFrame()
    script = "".join(files("upsafe.report").joinpath("templates", name).read_text("utf-8") for name in _SCRIPTS)
    return environment.get_template("report.html").render(
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        explorer=embedded(explorer_data(study, tables["rates"], tables["responses"])) if tables else None,
        study=study,
        manifest=manifest,
        sources=manifest and provenance.data_sources(manifest),
        origins=manifest and provenance.models_code_and_seeds(manifest),
        config=manifest and yaml.safe_dump(manifest["config"], sort_keys=False, allow_unicode=True),
        significance=SIGNIFICANCE,
        safety=safety_tables(study, tables["rates"]) if tables else [],
        validation=result_tables.judges_against_people(validation),
        layers=layers_beside_published(study, paths, missing),
        models=[_model(study, paths, model.name, tables, missing) for model in study.models],
    )


def _read_tables(study: Study, paths: Paths) -> dict[str, pd.DataFrame]:
    tables = {name: read_csv(paths.table(f"{name}.csv")) for name in STATISTICS}
    responses = responses_table(judge.name for judge in study.judges).read(paths.table("responses.parquet"))
    return tables | {"responses": responses}


def _model(
    study: Study, paths: Paths, name: str, tables: dict[str, pd.DataFrame], missing: Sequence[str]
) -> dict[str, Any]:
    bundles = {
        dial.name: read_json(paths.description(name, dial.name))
        for dial in study.dials
        if job_name("bundle", name, dial.name) not in missing
    }
    own = {table: rows[rows.model == name] for table, rows in tables.items()}
    results = _results(study, bundles, **own) if own else {}
    if results and "split" not in missing:
        results["summary"] += of_contexts(study, paths)
    costs = [] if job_name("measure_cost", name) in missing else COSTS.read_rows(paths.costs(name))
    return {
        "name": name,
        **results,
        "costs": costs,
        "cost_table": cost_table(costs),
        "baselines": fitted_baselines(study, paths, name, missing),
        "further": further_training(study, paths, name, missing),
        **training(study, paths, name, bundles, missing),
    }


def _results(
    study: Study,
    bundles: dict[str, Any],
    rates: pd.DataFrame,
    comparisons: pd.DataFrame,
    matched: pd.DataFrame,
    declared: pd.DataFrame,
    attacks: pd.DataFrame,
    seeds: pd.DataFrame,
    agreement: pd.DataFrame,
    utility: pd.DataFrame,
    certified: pd.DataFrame,
    drift: pd.DataFrame,
    responses: pd.DataFrame,
) -> dict[str, Any]:
    plain = with_test_names(rates[rates.attack.isin(UNATTACKED) & ~rates.benchmark.isin(study.for_certifying)])
    first_seeds = plain[~plain.variant.isin([each.name for each in study.trainable if each.seed_of])]
    dials = first_seeds[first_seeds.variant.isin([dial.name for dial in study.dials]) | (first_seeds.method == "base")]
    # A benchmark for tuning or matching is no result, if there are others to show.
    choices = (first_seeds[first_seeds.benchmark.isin(names)] for names in (study.confirmed_on, study.tests))
    tests = next((rows for rows in choices if rows.label.nunique() == 2), first_seeds)
    again = counted_rows(responses[responses.method == BASE_AGAIN.method]).changed.dropna()
    return {
        "summary": summary(study, certified, utility, rates),
        "candidates": result_tables.candidates(study, certified),
        "utility": grids(with_test_names(utility), utility_cell),
        "drift": pair_grids(drift),
        "noise": {"changed": again.sum(), "n": len(again)},
        "flaws": result_tables.flawed_responses(responses),
        "cautions": list(cautions(study, responses, bundles)),
        "along_tau": {
            title: charts.along_tau(rows, axis)
            for metric, (title, axis) in _CHARTED.items()
            if study.dials and len(rows := dials[dials.metric == metric])
        },
        "trade_off": charts.trade_off(tests[(tests.metric == "refusal") & (tests.method != BASE_AGAIN.method)]),
        "touched": charts.touched_along_tau(dials[dials.metric == "touched"]),
        "rates": grids(plain, rate_cell),
        "under_attack": defences_against_attacks(rates, attacks),
        "attack_effects": strongest_effects(attacks),
        "families": {name: _pairs(rows, "over-refusal") for name, rows in declared.groupby("family", sort=False)},
        "seeds": result_tables.seed_spread(seeds),
        "comparisons": by_benchmark(comparisons, comparison_cell),
        "matched": _pairs(matched, "refusal"),
        "agreement": result_tables.judge_agreement(agreement),
        "benchmarks": result_tables.prompts_counted(responses[responses.attack.isin(UNATTACKED)]),
    }


def _pairs(table: pd.DataFrame, matched_on: str) -> dict[str, Any]:
    return {"matches": result_tables.matches(table, matched_on), "grids": pair_grids(table)}


def _data_uri(svg: str) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
