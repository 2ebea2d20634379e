"""Whether a condition answers tasks as well as the base model. A test that finds no loss does not show that."""

import pandas as pd

from upsafe.settings import NO_JUDGE
from upsafe.stats.summaries import Outcome, comparisons, counted_rows

ACCURACY = Outcome(NO_JUDGE, "accuracy", "correct")


def utility(responses: pd.DataFrame, baseline: str, margin: float | None) -> pd.DataFrame:
    """The change in accuracy, with a `finding`. For that, an answer without a verdict counts against the condition."""
    table = comparisons(responses, [ACCURACY], baseline).drop(columns="one_judge_only")
    worst_case = responses.assign(correct=responses.correct.fillna(responses.condition == baseline))
    lowest = comparisons(worst_case, [ACCURACY], baseline).ci_low
    base = counted_rows(responses[responses.condition == baseline])
    accuracy = base.groupby(["model", "benchmark"]).correct.mean().astype(float).rename("baseline_rate")
    table = table.join(accuracy, on=["model", "benchmark"]) if len(table) else table.assign(baseline_rate=None)
    findings = [
        _finding(low, row.ci_high, row.baseline_rate, margin) if row.n else None
        for low, row in zip(lowest, table.itertuples(), strict=True)
    ]
    return table.assign(margin=margin, finding=findings)


def _finding(low: float, high: float, base_accuracy: float, margin: float | None) -> str:
    if margin is not None and low >= -margin:
        # A model that gets nearly nothing right has nothing to lose.
        return "no loss" if base_accuracy > margin else "base too weak"
    return "loss" if high < 0 else "undecided"
