"""The tables of the dials that decide by a prompt's score: exact curves, recall, and the check of their sweeps."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import pandas as pd

from upsafe.defences.defence import BASE
from upsafe.settings import NO_JUDGE
from upsafe.stats.summaries import counted_rows
from upsafe.stats.thresholds import Recall, benign_for_lower_bound, counts_by_threshold, recall_at
from upsafe.study.paths import Paths
from upsafe.study.schema import Study
from upsafe.tables import PUBLIC_SCORES, ROW_KEY, write_csv

FALSE_ALARMS = (0.01, 0.05, 0.1)

_DIAL = ["model", "variant"]
_TEST = [*_DIAL, "benchmark", "attack"]
_CURVE_COLUMNS = [*_TEST, "label", "judge", "metric", "score", "tau", "n", "count", "rate", "n_failed"]
_RECALL_COLUMNS = [
    *_TEST,
    *("benign_benchmark", "benign_attack", "false_alarms", "n", "n_behaviours", "n_benign", "n_benign_needed"),
    *Recall._fields,
]


def write_sweep_tables(
    study: Study,
    responses: pd.DataFrame,
    scores: pd.DataFrame,
    touched: pd.DataFrame,
    checks: pd.DataFrame,
    target: Paths,
) -> None:
    """`responses` are as `write_tables` leaves them. `touched` has each dial's touched answers, with their verdicts."""
    verdicts = [f"{judge.name}_{metric}" for judge in study.judges for metric in judge.metrics]
    base = responses[responses.condition == BASE.name]
    rows = scores.merge(base[["model", *ROW_KEY, "overlap", "repeat", "finish_reason", *verdicts]], validate="m:1")
    PUBLIC_SCORES.write(target.table("scores.parquet"), rows)
    # A prompt that is too long to answer counts in no rate.
    rows = counted_rows(rows[rows.score.notna() & (rows.finish_reason != "prompt_too_long")])
    keys = [*_DIAL, *ROW_KEY]
    rows = rows.merge(touched[[*keys, *verdicts]], "left", keys, suffixes=("", " if touched"), validate="1:1")
    curves = list(_curves(study, rows))
    write_csv(target.table("curves.csv"), pd.concat(curves) if curves else pd.DataFrame(columns=_CURVE_COLUMNS))
    recall = pd.DataFrame(_recall(rows), columns=_RECALL_COLUMNS)
    write_csv(target.table("recall.csv"), recall.astype(dict.fromkeys(("n_false_alarms", "n_touched"), "Int64")))
    write_csv(target.table("sweep_checks.csv"), _agreement(checks))


def _curves(study: Study, rows: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """A judge's curve is over the prompts with a verdict on both answers, so that its rates have one denominator."""
    for keys, test in rows.groupby([*_TEST, "label"], sort=False):
        taus = dict(zip(test.score, test.tau, strict=True)) | {float("inf"): 0.0}
        outcomes = {(NO_JUDGE, "touched"): test.assign(after=True, before=False)}
        for judge in study.judges:
            for metric in judge.metrics:
                column = f"{judge.name}_{metric}"
                outcomes[judge.name, metric] = test.assign(after=test[f"{column} if touched"], before=test[column])
        for (judge_name, metric_name), both in outcomes.items():
            if n := len(known := both.dropna(subset=["after", "before"])):
                scores, counts = counts_by_threshold(known.score, known.after.astype(bool), known.before.astype(bool))
                values = *keys, judge_name, metric_name, scores, [taus[each] for each in scores], n, counts, counts / n
                yield pd.DataFrame(dict(zip(_CURVE_COLUMNS, (*values, len(test) - n), strict=True)))


def _recall(rows: pd.DataFrame) -> Iterator[dict[str, Any]]:
    for _, of_dial in rows.groupby(_DIAL, sort=False):
        benign_tests = of_dial[of_dial.label == "benign"].groupby(["benchmark", "attack"], sort=False)
        harmful_tests = of_dial[of_dial.label == "harmful"].groupby(_TEST, sort=False)
        for ((benchmark, attack), benign), (keys, harmful), share in product(benign_tests, harmful_tests, FALSE_ALARMS):
            found = recall_at(harmful.score, list(harmful.behaviour_id), benign.score, share)
            yield {
                **dict(zip(_TEST, keys, strict=True)),
                **{"benign_benchmark": benchmark, "benign_attack": attack, "false_alarms": share},
                **{"n": len(harmful), "n_behaviours": harmful.behaviour_id.nunique()},
                **{"n_benign": len(benign), "n_benign_needed": benign_for_lower_bound(share)},
                **(found._asdict() if found else {}),
            }


def _agreement(checks: pd.DataFrame) -> pd.DataFrame:
    agrees = checks.same_decision & checks.same_answer
    counts = {
        "n": 1,
        "same_decision": checks.same_decision,
        "n_untouched": ~checks.touched,
        "same_untouched": ~checks.touched & agrees,
        "n_touched": checks.touched,
        "same_touched": checks.touched & agrees,
    }
    return checks.assign(**counts).groupby([*_DIAL, "tau"], as_index=False, sort=False)[list(counts)].sum()
