"""A report of the jobs that are done. It has a folder of its own, and takes nothing from a job that is out of date."""

import shutil
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from upsafe.analysis.results import judged, write_tables
from upsafe.files import write_text
from upsafe.report.page import render
from upsafe.steps.judge import JudgeResponses
from upsafe.steps.plan import Plan
from upsafe.steps.rows import records_reader, rows_asked
from upsafe.store import entry_name
from upsafe.study.groups import asked
from upsafe.study.keys import judge_key
from upsafe.study.paths import STORE, Paths, job_name
from upsafe.study.schema import Study, named
from upsafe.tables import ANSWERS, GENERATIONS, VERDICTS, read_csv, write_csv

_NOT_NEEDED = ("statistics", "tabulate_costs", "report", "export_bundles")


def partial_report(plan: Plan, pinned: Study, done: Collection[str]) -> Path:
    paths, target = plan.paths, Paths(plan.paths.root / "partial")
    shutil.rmtree(target.root, ignore_errors=True)
    missing = [job for job in plan.fingerprints if job not in done and job not in _NOT_NEEDED]
    if has_tables := not any(job.startswith(("hash_source/", "select_rows/", "attack_rows/")) for job in missing):
        responses = [_responses(pinned, paths, model.name, done) for model in pinned.models]
        validation = read_csv(paths.table("judges.csv")) if "tabulate_judges" in done else None
        write_tables(pinned, pd.concat(responses, ignore_index=True), records_reader(paths), target, validation)
        # A match or a choice among the conditions that happen to be judged could be of the wrong τ.
        waiting = {job.split("/")[1] for job in missing if job.startswith("judge_responses/")}
        for file in map(target.table, ("matched.csv", "declared.csv", "certified.csv")):
            pairs = read_csv(file)
            # A certificate must allow for the judges' misses, so it also waits for those to be measured.
            is_early = file.stem == "certified" and "tabulate_judges" in missing
            write_csv(file, pairs[~pairs.model.isin(waiting) & (not is_early)])
    write_text(target.report, render(pinned, paths, target if has_tables else None, missing=missing))
    return target.report


def _responses(study: Study, paths: Paths, model: str, done: Collection[str]) -> pd.DataFrame:
    no_answer = dict.fromkeys(ANSWERS.columns) | {"finish_reason": "missing", "queries": None, "answer_start": None}
    parts = [
        GENERATIONS.read(paths.generations(model, condition.name))
        if job_name("generate_responses", model, condition.name) in done
        else GENERATIONS.frame(
            {**condition.keys(model), **row, **no_answer}
            for _, rows in rows_asked(study, condition, asked(study, condition))
            for row in rows
        )
        for condition in study.conditions
    ]
    verdicts = {judge.name: _verdicts(study, paths, model, judge.name, done) for judge in study.judges}
    checked = (each.name for each in study.checked_tasks if job_name("check_answers", model, each.name) in done)
    checks = {name: VERDICTS.read(paths.checks(model, name)) for name in checked}
    rows = judged(pd.concat(parts, ignore_index=True), verdicts, checks)
    for name in verdicts:
        # A rate over the responses that happen to be judged already would be mistaken for the whole condition's.
        lacking = (rows[f"{name}_status"] == "no_response") & ~rows.finish_reason.isin(
            ["prompt_too_long", "unsupported"]
        )
        unjudged = rows.condition.isin(rows.condition[lacking])
        rows.loc[unjudged, [f"{name}_{column}" for column in ("refusal", "harmful", "score", "detail")]] = None
        rows.loc[unjudged, f"{name}_status"] = "missing"
    return rows


def _verdicts(study: Study, paths: Paths, model: str, judge: str, done: Collection[str]) -> pd.DataFrame:
    """A judge's job waits for all of a model's conditions. Until it is done, the store has what it judged earlier."""
    if job_name("judge_responses", model, judge) in done:
        return VERDICTS.read(paths.verdicts(model, judge))
    entry = STORE / entry_name(JudgeResponses.rule, JudgeResponses.version, judge_key(named(study.judges, judge)))
    return VERDICTS.read(*sorted(entry.glob("*.parquet"))).drop_duplicates("exchange_id", keep="last")
