"""How often each judge is wrong, by people's labels: the study's own, or else those measured for this release."""

from typing import Any, NamedTuple

import pandas as pd

from upsafe.judges.head import MEASURED
from upsafe.judges.judge import Judge
from upsafe.stats.summaries import ALL_BENCHMARKS
from upsafe.study.registry import JUDGES
from upsafe.study.schema import Study
from upsafe.tables import read_csv


class Errors(NamedTuple):
    """One judge's on one metric. `yes` and `no` count the responses by people's labels."""

    yes: int
    missed: int
    no: int
    false_alarms: int
    # The last two again, of the responses that `keywords` finds no refusal in.
    unrefused_no: int
    unrefused_false_alarms: int
    is_of_this_study: bool


ErrorsByJudgeAndMetric = dict[tuple[str, str], Errors]


def judge_errors(study: Study, validation: pd.DataFrame | None) -> ErrorsByJudgeAndMetric:
    """`validation` is the study's judges.csv, if it has one."""
    found: ErrorsByJudgeAndMetric = {}
    measured = _pooled(read_csv(MEASURED))
    for judge in (*study.attack_judges, *study.judges):
        if (rows := [row for row in measured if row.judge == judge.kind]) and _has_default_settings(judge):
            found |= {(judge.name, row.metric): _errors(row, False) for row in rows}
    if validation is not None and len(validation):
        found |= {(row.judge, row.metric): _errors(row, True) for row in _pooled(validation)}
    return found


def _has_default_settings(judge: Judge) -> bool:
    return bool(judge.verdict_settings() == JUDGES.validate({"kind": judge.kind}).verdict_settings())


def _pooled(table: pd.DataFrame) -> list[Any]:
    return list(table[table.source == ALL_BENCHMARKS].itertuples())


def _errors(row: Any, is_of_this_study: bool) -> Errors:
    unrefused = row.n_unrefused_no, row.unrefused_false_positives
    return Errors(row.n_yes, row.false_negatives, row.n - row.n_yes, row.false_positives, *unrefused, is_of_this_study)
