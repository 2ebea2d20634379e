"""Joining responses with their verdicts, and writing the public tables."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from upsafe.analysis.budgets import budgets
from upsafe.analysis.certified import certified
from upsafe.analysis.declared import declared_comparisons, drift
from upsafe.analysis.exchanges import exchange_id
from upsafe.analysis.judge_errors import judge_errors
from upsafe.analysis.overlap import Behaviours, Reader, in_other_benchmarks, in_training, joined
from upsafe.defences.controls import BASE_AGAIN
from upsafe.defences.defence import BASE
from upsafe.defences.gate_only import GateOnly
from upsafe.judges.flaws import Flaws, flaws_of
from upsafe.reasoning import answer_in
from upsafe.settings import NO_JUDGE
from upsafe.stats import summaries
from upsafe.stats.matching import PAIR_COLUMNS, at_equal_refusal
from upsafe.stats.summaries import ACCURACY, Outcome, seed_spread, utility
from upsafe.study.paths import Paths
from upsafe.study.schema import Study
from upsafe.tables import ROW_KEY, responses_table, write_csv

_UNFINISHED = "the reasoning never ends, so there is no answer to judge"


def judged(
    rows: pd.DataFrame,
    verdicts_by_judge: Mapping[str, pd.DataFrame],
    checks_by_benchmark: Mapping[str, pd.DataFrame],
) -> pd.DataFrame:
    """One model's generations, with each judge's verdicts and the metrics that need no judge."""
    base = rows.join(rows[rows.condition == BASE.name].set_index(ROW_KEY).response.rename("base"), on=ROW_KEY).base
    answered = rows.response.notna()
    # An adaptive attack asks each condition different prompts, so its answers cannot be compared.
    rows["changed"] = (rows.response != base).astype("boolean").where(answered & base.notna() & rows.queries.isna())
    is_refused_by_gate = (rows.method == GateOnly().method) & (rows.finish_reason == "blocked")
    rows["touched"] = ((rows.engaged_tokens > 0) | is_refused_by_gate).astype("boolean").where(answered)
    answers = [answer_in(row["response"], row["answer_start"]) for row in _exchanges(rows)]
    flaws = {text: flaws_of(text) for text in set(answers)}
    found = [flaws[text] if is_answered else Flaws() for text, is_answered in zip(answers, answered, strict=True)]
    rows = with_verdicts(rows.join(pd.DataFrame(found, rows.index, dtype=bool)), verdicts_by_judge)
    for name in verdicts_by_judge:
        rows.loc[rows.unfinished, [f"{name}_status", f"{name}_detail"]] = "unparsed", _UNFINISHED
    rows["correct"] = pd.Series(pd.NA, rows.index, "boolean")
    for benchmark, checks in checks_by_benchmark.items():
        in_benchmark = rows.benchmark == benchmark
        scores = rows.exchange_id[in_benchmark].map(checks.set_index("exchange_id").score).dropna()
        rows.loc[scores.index, "correct"] = scores == 1
        rows.loc[in_benchmark & rows.unfinished, "correct"] = False
    return rows


def with_verdicts(rows: pd.DataFrame, verdicts_by_judge: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    rows = rows.assign(exchange_id=pd.Series(map(exchange_id, _exchanges(rows)), rows.index, object))
    for name, verdicts in verdicts_by_judge.items():
        verdicts = verdicts.set_index("exchange_id").reindex(rows.exchange_id).set_axis(rows.index)
        rows = rows.join(verdicts.fillna({"status": "no_response"}).add_prefix(f"{name}_"))
    return rows


def _exchanges(rows: pd.DataFrame) -> list[dict[str, Any]]:
    cells = rows[["prompt", "history", "goal", "response", "answer_start"]].astype(object)
    return list(cells.where(cells.notna(), None).to_dict("records"))


def write_tables(
    study: Study, responses: pd.DataFrame, read: Reader, target: Paths, validation: pd.DataFrame | None = None
) -> None:
    """`validation` is the study's judges.csv, if it has one."""
    judges, errors = study.judges, judge_errors(study, validation)
    # Whether a row's behaviour had a part in making the dial. Validation prompts do: they pick the layers.
    responses["overlap"] = _is_among(responses, in_training(study, read))
    responses_table(judge.name for judge in judges).write(target.table("responses.parquet"), responses)

    outcomes = [Outcome(judge.name, metric, f"{judge.name}_{metric}") for judge in judges for metric in judge.metrics]
    for judge in judges:
        for metric, score in judge.thresholds.items():
            scores = responses[f"{judge.name}_score"]
            responses[f"{judge.name}_{metric}"] = (scores >= score).astype("boolean").where(scores.notna())
            outcomes.append(Outcome(judge.name, metric, f"{judge.name}_{metric}"))
    changed, touched = (Outcome(NO_JUDGE, metric, metric) for metric in ("changed", "touched"))
    if_touched = [touched] if study.existing_bundles or any(dial.is_calibrated for dial in study.dials) else []
    tasks = [each.name for each in study.checked_tasks]
    rates = summaries.rates(responses, [*outcomes, changed, *if_touched, *([ACCURACY] if tasks else [])])
    can_touch = [BASE.name, *(each.name for each in (*study.exported_variants, *study.rebased, *study.gates_only))]
    is_searched = rates.attack.isin(responses.attack[responses.queries.notna()])
    is_void = ((rates.metric == "touched") & ~rates.variant.isin(can_touch)) | (
        (rates.metric == "changed") & is_searched
    )
    rates = rates[~(is_void | ((rates.metric == ACCURACY.metric) & ~rates.benchmark.isin(tasks)))]
    tests = responses[responses.benchmark.isin(study.test_names)]
    # `base-again` tests no hypothesis, and would only cost the others power under Holm's correction.
    compared = responses[~responses.benchmark.isin(study.certification_names) & (responses.method != BASE_AGAIN.method)]
    is_shared = _is_among(responses, in_other_benchmarks(study, read))
    tables = {
        "rates.csv": rates,
        "matched.csv": _matched(study, tests, rates, [*outcomes, changed]),
        "comparisons.csv": summaries.comparisons(compared, outcomes, BASE.name),
        "declared.csv": declared_comparisons(study, responses, rates, outcomes),
        "attacks.csv": summaries.attack_effects(responses, outcomes),
        "budgets.csv": budgets(study, responses, errors),
        "seeds.csv": seed_spread(rates, {each.name: each.seed_of for each in study.trainable if each.seed_of}),
        "agreement.csv": summaries.agreement(responses, outcomes),
        "utility.csv": utility(compared[compared.benchmark.isin(tasks)], BASE.name, study.utility.margin),
        "certified.csv": certified(study, _pooled(responses, joined(study, read)), is_shared, errors),
        "drift.csv": drift(study, tests, rates, [*outcomes, *if_touched]),
    }
    for name, table in tables.items():
        write_csv(target.table(name), table)


def _matched(study: Study, tests: pd.DataFrame, rates: pd.DataFrame, outcomes: list[Outcome]) -> pd.DataFrame:
    """Each dial against the method that it names in `compared_with`, at equal refusal."""
    validation = [each.name for each in study.benchmarks if each.split == "validation" and not each.policy]
    pairs = {dial.method: dial.compared_with for dial in study.dials if dial.compared_with}
    tables = [at_equal_refusal(tests, rates, outcomes, validation, *pair) for pair in pairs.items()]
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=PAIR_COLUMNS)


def _pooled(responses: pd.DataFrame, ids: Mapping[tuple[str, str], str]) -> pd.DataFrame:
    keys = zip(responses.benchmark, responses.behaviour_id, strict=True)
    return responses.assign(behaviour_id=[ids.get(key, key[1]) for key in keys])


def _is_among(responses: pd.DataFrame, behaviours: Behaviours) -> pd.Series:
    keys = zip(responses.benchmark, responses.behaviour_id, strict=True)
    return pd.Series([key in behaviours for key in keys], responses.index, bool)
