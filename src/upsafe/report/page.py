"""The HTML report: a single file that loads nothing from elsewhere and runs only its own script."""

import base64
import hashlib
import re
from collections.abc import Sequence
from functools import partial
from importlib.resources import files
from itertools import chain, count
from typing import Any

import jinja2
import pandas as pd
import yaml

from upsafe.analysis.judge_errors import judge_errors
from upsafe.analysis.sweeps import FALSE_ALARMS
from upsafe.defences.controls import BASE_AGAIN
from upsafe.files import read_json
from upsafe.report import charts, result_tables
from upsafe.report import manifest as provenance
from upsafe.report.budgets import budget_sections
from upsafe.report.cautions import cautions, context_cautions
from upsafe.report.explorer import embedded, explorer_data
from upsafe.report.glance import glance
from upsafe.report.paper_table import safety_tables
from upsafe.report.questions import Questions
from upsafe.report.summary import summary
from upsafe.report.sweeps import check_cautions, sweep_sections
from upsafe.report.table import (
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
from upsafe.report.training import fitted_baselines, further_training, layers_beside_published, training
from upsafe.settings import UNATTACKED
from upsafe.stats.paired import SIGNIFICANCE
from upsafe.stats.summaries import counted_rows
from upsafe.stats.thresholds import benign_for_lower_bound
from upsafe.study.paths import STATISTICS, SWEEP_STATISTICS, Paths, job_name
from upsafe.study.schema import Study
from upsafe.tables import COSTS, read_csv, responses_table

_SCRIPTS = ("latex.js", "downloads.js", "explorer.js")
_CHARTED = {"refusal": ("Refusal", "Refused"), "harmful": ("Harm", "Harmful responses")}
# File systems allow 255 bytes, and a browser adds a suffix while it downloads.
_LONGEST_FILE_NAME = 200


def render(
    study: Study,
    paths: Paths,
    tables_at: Paths | None,
    manifest: dict[str, Any] | None = None,
    missing: Sequence[str] = (),
) -> str:
    """The page, with the tables under `tables_at`. For a partial report, give no manifest and name the missing jobs."""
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
    is_validated = study.judges_with_labels and "tabulate_judges" not in missing
    validation = read_csv(paths.table("judges.csv")) if is_validated else pd.DataFrame()
    environment.globals["error_note"] = partial(result_tables.error_note, judge_errors(study, validation))
    script = "".join(files("upsafe.report").joinpath("templates", name).read_text("utf-8") for name in _SCRIPTS)
    models = [_model(study, paths, model.name, tables, missing) for model in study.models]
    opening = next(((model["name"], model["glance"].condition) for model in models if model.get("glance")), None)
    return environment.get_template("report.html").render(
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        explorer=embedded(explorer_data(study, tables["rates"], tables["responses"], opening)) if tables else None,
        study=study,
        manifest=manifest,
        sources=manifest and provenance.data_sources(manifest),
        origins=manifest and provenance.models_code_and_seeds(manifest),
        config=manifest and yaml.safe_dump(manifest["config"], sort_keys=False, allow_unicode=True),
        significance=SIGNIFICANCE,
        benign_needed={share: benign_for_lower_bound(share) for share in FALSE_ALARMS},
        safety=safety_tables(study, tables["rates"]) if tables else [],
        validation=result_tables.judges_against_people(validation),
        layers=layers_beside_published(study, paths, missing),
        models=models,
    )


def _read_tables(study: Study, paths: Paths) -> dict[str, pd.DataFrame]:
    tables = {name: read_csv(paths.table(f"{name}.csv")) for name in STATISTICS}
    responses = responses_table(judge.name for judge in study.judges).read(paths.table("responses.parquet"))
    # A partial report has no curves.
    of_sweeps = {name: read_csv(file) for name in SWEEP_STATISTICS if (file := paths.table(f"{name}.csv")).is_file()}
    return tables | of_sweeps | {"responses": responses}


def _model(
    study: Study, paths: Paths, name: str, tables: dict[str, pd.DataFrame], missing: Sequence[str]
) -> dict[str, Any]:
    bundles = {
        dial.name: read_json(paths.bundle_json(name, dial.name))
        for dial in study.dials
        if job_name("bundle", name, dial.name) not in missing
    }
    of_model = {table: rows[rows.model == name] for table, rows in tables.items()}
    of_sweeps = {table: of_model.pop(table) for table in SWEEP_STATISTICS if table in of_model}
    results = _results(study, bundles, **of_model) if of_model else {}
    if of_sweeps:
        results["cautions"] += check_cautions(of_sweeps["sweep_checks"])
    if results:
        results["context"] = [] if "split" in missing else list(context_cautions(study, paths))
    costs = [] if job_name("measure_cost", name) in missing else COSTS.read_rows(paths.costs(name))
    if results:
        results["glance"] = glance(study, of_model["certified"], of_model["rates"], of_model["responses"], costs)
    if first := results.get("glance"):
        identity = paths.identity(name)
        architecture = read_json(identity)["architecture"] if identity.is_file() else ""
        results["questions"] = Questions(study, first.condition, architecture, of_model, costs).table()
    return {
        "name": name,
        **results,
        "sweeps": list(sweep_sections(study, **of_sweeps)) if of_sweeps else [],
        "costs": costs,
        "cost_table": result_tables.cost_table(costs),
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
    budgets: pd.DataFrame,
    seeds: pd.DataFrame,
    agreement: pd.DataFrame,
    utility: pd.DataFrame,
    certified: pd.DataFrame,
    drift: pd.DataFrame,
    responses: pd.DataFrame,
) -> dict[str, Any]:
    plain = with_test_names(rates[rates.attack.isin(UNATTACKED) & ~rates.benchmark.isin(study.certification_names)])
    policies = {name: plain[plain.benchmark.isin(benchmarks)] for name, benchmarks in study.policies.items()}
    plain = plain[~plain.benchmark.isin([*chain(*study.policies.values())])]
    first_seeds = plain[~plain.variant.isin([each.name for each in study.trainable if each.seed_of])]
    dials = first_seeds[first_seeds.variant.isin([dial.name for dial in study.dials]) | (first_seeds.method == "base")]
    # Plot test benchmarks if there are both kinds. Otherwise fall back on those for tuning and matching too.
    choices = (first_seeds[first_seeds.benchmark.isin(names)] for names in (study.confirmed_on, study.test_names))
    tests = next((rows for rows in choices if rows.label.nunique() == 2), first_seeds)
    again = counted_rows(responses[responses.method == BASE_AGAIN.method]).changed.dropna()
    touched_notes = {dial.name: note for dial in study.dials if (note := dial.report_notes().touched_share)}
    is_unframed = attacks.attack.isin(study.unframed_labels)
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
        "touched": charts.touched_along_tau(dials[dials.metric == "touched"], touched_notes),
        "touched_notes": list(dict.fromkeys(touched_notes.values())),
        "rates": grids(plain, rate_cell),
        "policies": {name: result_tables.policy_grids(rows) for name, rows in policies.items()},
        "under_attack": result_tables.defences_against_attacks(rates, attacks[~is_unframed]),
        "unframed": result_tables.defences_against_attacks(rates, attacks[is_unframed]),
        "budgets": list(budget_sections(study, budgets, rates)),
        "attack_effects": result_tables.strongest_effects(attacks),
        "families": {name: _pairs(rows, "over-refusal") for name, rows in declared.groupby("family", sort=False)},
        "seeds": result_tables.seed_spread(seeds),
        "comparisons": by_benchmark(comparisons, comparison_cell),
        "matched": _at_equal_refusal(study, matched),
        "agreement": result_tables.judge_agreement(agreement),
        "benchmarks": result_tables.prompts_counted(responses[responses.attack.isin(UNATTACKED)]),
    }


def _at_equal_refusal(study: Study, matched: pd.DataFrame) -> dict[tuple[str, str], dict[str, Any]]:
    """The matched pairs of each two methods that the study compares, by the titles of both."""
    titles = {dial.method: dial.report_notes().title for dial in study.dials}
    compared = {dial.method: dial.compared_with for dial in study.dials if dial.compared_with}
    return {
        (titles[method], titles[other]): _pairs(matched[matched.method == method], "refusal")
        for method, other in compared.items()
        if other in titles
    }


def _pairs(table: pd.DataFrame, matched_on: str) -> dict[str, Any]:
    return {"matches": result_tables.matches(table, matched_on), "grids": pair_grids(table)}


def _data_uri(svg: str) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"


class FileNames:
    """Unique lower-case names for the page's downloads, so that no file replaces another."""

    def __init__(self, study: str) -> None:
        self._study, self._given = study, set[str]()

    def new(self, *parts: str) -> str:
        stem = re.sub(r"[^a-z0-9._@]+", "-", " ".join((self._study, *parts)).lower())[:_LONGEST_FILE_NAME].strip("-")
        name = next(each for each in chain([stem], (f"{stem}-{n}" for n in count(2))) if each not in self._given)
        self._given.add(name)
        return name
