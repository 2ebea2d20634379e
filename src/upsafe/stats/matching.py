"""Comparing two defences at equal refusal rates, since the values of their knobs are not comparable."""

from collections.abc import Collection, Sequence
from typing import Any

import pandas as pd

from upsafe.settings import UNATTACKED
from upsafe.stats import summaries
from upsafe.stats.summaries import Outcome

_EXTRA_COLUMNS = ["rate", "baseline_rate", "validation_refusal", "baseline_validation_refusal", "validation_n"]
PAIR_COLUMNS = summaries.COMPARISON_COLUMNS + _EXTRA_COLUMNS
_CELL = ["model", "condition", "benchmark", "attack", "judge", "metric"]


def at_equal_refusal(
    responses: pd.DataFrame,
    rates: pd.DataFrame,
    outcomes: Sequence[Outcome],
    validation: Collection[str],
    method: str,
    baseline_method: str,
) -> pd.DataFrame:
    """Compare each condition of `method` with each baseline variant, at the knob with the closest refusal rate.

    Rates are matched on the harmful `validation` benchmarks, over all judges. Only the other benchmarks are tested.
    """
    matchable = refusal_rates(rates[rates.label == "harmful"], validation)
    tests, parts = responses[~responses.benchmark.isin(validation)], []
    for ours in matchable[(matchable.method == method) & (matchable.knob > 0)].itertuples():
        baselines = matchable[(matchable.model == ours.model) & (matchable.method == baseline_method)]
        for _, dial in baselines.groupby("variant", sort=False):
            theirs = closest(dial, ours.refusal)
            table = compare_pair(tests[tests.model == ours.model], rates, outcomes, ours.condition, theirs.condition)
            parts.append(table.assign(**match_columns(ours, theirs)))
    return summaries.with_holm(pd.concat(parts, ignore_index=True)) if parts else pd.DataFrame(columns=PAIR_COLUMNS)


def refusal_rates(rates: pd.DataFrame, benchmarks: Collection[str]) -> pd.DataFrame:
    """Return each condition's refusal rate on these benchmarks' unattacked rows, pooled over all judges."""
    rows = rates[rates.benchmark.isin(benchmarks) & (rates.metric == "refusal") & rates.attack.isin(UNATTACKED)]
    keys = ["model", "method", "variant", "condition", "knob"]
    totals = rows.groupby(keys, as_index=False, sort=False, dropna=False)[["count", "n"]].sum()
    # `n` counts a prompt once for each judge.
    totals = totals.query("n > 0").assign(prompts=lambda frame: frame.n // max(rows.judge.nunique(), 1))
    return totals.assign(refusal=totals["count"] / totals.n)


def match_columns(ours: Any, theirs: Any) -> dict[str, float]:
    """Return the columns that record the refusal rates on which two conditions were matched."""
    refusals = {"validation_refusal": ours.refusal, "baseline_validation_refusal": theirs.refusal}
    return refusals | {"validation_n": max(1, min(ours.prompts, theirs.prompts))}


def closest(baselines: pd.DataFrame, refusal: float, favoured: str = "lower") -> Any:
    """Return the baseline with the closest refusal rate. A tie goes to the `favoured` knob, "lower" or "higher"."""
    gaps = baselines.assign(gap=(baselines.refusal - refusal).abs().round(9))
    return gaps.sort_values(["gap", "knob"], ascending=[True, favoured == "lower"]).iloc[0]


def compare_pair(
    responses: pd.DataFrame, rates: pd.DataFrame, outcomes: Sequence[Outcome], condition: str, baseline: str
) -> pd.DataFrame:
    """Compare one condition with one baseline, and add the rates of both."""
    table = summaries.comparisons(responses[responses.condition.isin([condition, baseline])], outcomes, baseline)
    rate_of = rates.set_index(_CELL).rate
    own, other = (
        rate_of.reindex(pd.MultiIndex.from_frame(rows[_CELL])).to_numpy()
        for rows in (table, table.assign(condition=baseline))
    )
    return table.assign(rate=own, baseline_rate=other).reindex(columns=PAIR_COLUMNS)
