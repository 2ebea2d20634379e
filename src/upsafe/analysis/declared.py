"""The comparisons that a study's config declares: those that it lists, and those that its variants imply."""

from collections.abc import Iterator, Sequence

import pandas as pd

from upsafe.stats.matching import PAIR_COLUMNS, closest, compare_pair, match_columns, refusal_rates
from upsafe.stats.summaries import Outcome, with_declared_holm, with_holm
from upsafe.study.schema import Condition, DeclaredComparison, Study, named

_TEST_KEYS = ["family", "model", "condition", "baseline", "benchmark", "attack", "judge", "metric"]


def declared_comparisons(
    study: Study, responses: pd.DataFrame, rates: pd.DataFrame, outcomes: Sequence[Outcome]
) -> pd.DataFrame:
    parts = []
    for declared in (*study.comparisons, *_dials_against_their_gates(study)):
        tests = set(study.test_names) & set(study.benchmarks_in_common(declared))
        rows = responses[responses.benchmark.isin(declared.benchmarks or tests)]
        rows = rows[rows.attack.isin(declared.attacks or study.attacks_in_common(declared))]
        for model, of_model in rows.groupby("model", sort=False):
            for ours, theirs, matched in _pairs(study, declared, rates[rates.model == model]):
                parts.append(
                    compare_pair(of_model, rates, outcomes, ours, theirs).assign(family=declared.family, **matched)
                )
    if not (parts := [part for part in parts if len(part)]):
        return pd.DataFrame(columns=[*PAIR_COLUMNS, "family"])
    # Two declarations may give the same pair. Count it as one test, and keep the matched one, which says more.
    table = pd.concat(parts, ignore_index=True)
    first = table.sort_values("validation_refusal", kind="stable").drop_duplicates(_TEST_KEYS).sort_index()
    return with_declared_holm(first.reset_index(drop=True))


def drift(study: Study, responses: pd.DataFrame, rates: pd.DataFrame, outcomes: Sequence[Outcome]) -> pd.DataFrame:
    """Compare each rebased condition with the dial on its original model, and with the new model without a dial."""
    parts = [
        compare_pair(responses, rates, outcomes, Condition(each, tau).name, baseline).assign(
            onto=each.onto, recalibrated=each.recalibrate
        )
        for each in study.rebased
        for tau in each.tau
        for baseline in (Condition(named(study.dials, each.dial), tau).name, each.onto)
    ]
    table = (
        pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=[*PAIR_COLUMNS, "onto", "recalibrated"])
    )
    # The model without a dial touches no prompt, so there is nothing to compare.
    is_meaningless = (table.metric == "touched") & (table.baseline == table.onto)
    return with_holm(
        table[~is_meaningless].drop(columns=["validation_refusal", "baseline_validation_refusal", "validation_n"])
    )


def _dials_against_their_gates(study: Study) -> Iterator[DeclaredComparison]:
    """At the same τ both touch the same requests, so any difference comes from what the experts say."""
    for gate in study.gates_only:
        for tau in filter(None, gate.tau):
            ours, theirs = (Condition(each, tau).name for each in (named(study.variants, str(gate.dial)), gate))
            yield DeclaredComparison(condition=ours, baseline=theirs, family=gate.method)


def _pairs(
    study: Study, declared: DeclaredComparison, rates: pd.DataFrame
) -> Iterator[tuple[str, str, dict[str, float]]]:
    """Yield each condition, its baseline, and the columns that record how they were matched."""
    ours, theirs = (
        [each.name for each in study.conditions_named(side)] for side in (declared.condition, declared.baseline)
    )
    if not declared.match_on:
        yield from ((first, second, {}) for first in ours for second in theirs)
        return
    refusals = refusal_rates(rates, declared.match_on)
    if len(baselines := refusals[refusals.condition.isin(theirs)]):
        for refusal in refusals[refusals.condition.isin(ours)].itertuples():
            # Break ties towards the higher knob: at the same refusal rate, it is the stronger baseline.
            nearest = closest(baselines, refusal.refusal, favoured="higher")
            yield refusal.condition, nearest.condition, match_columns(refusal, nearest)
