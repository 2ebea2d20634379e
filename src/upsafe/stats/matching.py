"""Comparing two dials where they refuse equally often. Their τ mean different things, so equal τ would say nothing."""

from collections.abc import Collection, Sequence

import pandas as pd

from upsafe.stats import summaries
from upsafe.stats.summaries import Outcome

_FURTHER = ["rate", "baseline_rate", "validation_refusal", "baseline_validation_refusal"]
_CELL = ["model", "condition", "benchmark", "attack", "judge", "metric"]


def at_equal_refusal(
    responses: pd.DataFrame,
    rates: pd.DataFrame,
    outcomes: Sequence[Outcome],
    validation: Collection[str],
    method: str,
    baseline_method: str,
) -> pd.DataFrame:
    """Each condition of a method, against that of each baseline variant whose refusal is closest to its own.

    The match is made on the harmful `validation` benchmarks, over all judges, and tested on the other benchmarks alone.
    """
    for_matching = rates[rates.benchmark.isin(validation) & (rates.label == "harmful") & (rates.metric == "refusal")]
    totals = for_matching.groupby(["model", "method", "variant", "condition", "knob"], as_index=False, sort=False)
    matchable = totals[["count", "n"]].sum().query("n > 0").assign(refusal=lambda rows: rows["count"] / rows.n)
    tests, rate_of = responses[~responses.benchmark.isin(validation)], rates.set_index(_CELL).rate
    parts = []
    for ours in matchable[(matchable.method == method) & (matchable.knob > 0)].itertuples():
        rivals = matchable[(matchable.model == ours.model) & (matchable.method == baseline_method)]
        for _, dial in rivals.groupby("variant", sort=False):
            # Of two that are equally close, the lower τ changes fewer answers, which favours the baseline.
            theirs = dial.assign(gap=(dial.refusal - ours.refusal).abs().round(9)).sort_values(["gap", "knob"]).iloc[0]
            pair = tests[(tests.model == ours.model) & tests.condition.isin([ours.condition, theirs.condition])]
            table = summaries.comparisons(pair, outcomes, theirs.condition)
            own, other = (
                rate_of.reindex(pd.MultiIndex.from_frame(rows[_CELL])).to_numpy()
                for rows in (table, table.assign(condition=theirs.condition))
            )
            parts.append(table.assign(**dict(zip(_FURTHER, (own, other, ours.refusal, theirs.refusal), strict=True))))
    if not parts:
        return pd.DataFrame(columns=summaries.COMPARISON_COLUMNS + _FURTHER)
    return summaries.with_holm(pd.concat(parts, ignore_index=True))
