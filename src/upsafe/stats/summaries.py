"""The study's tables of rates, comparisons and judge agreement, computed from its table of responses.

A row without a usable verdict is counted as failed, and left out of rates and pairs. It never counts as yes or no.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import combinations
from typing import Any, NamedTuple

import pandas as pd

from upsafe.settings import NO_JUDGE, UNATTACKED
from upsafe.stats.agreement import cohen_kappa, gwet_ac1, observed_agreement
from upsafe.stats.paired import SIGNIFICANCE, PairCounts, compare_behaviours, detectable, holm, rate_interval

CONDITION = ["model", "condition", "variant", "method", "knob"]
# A cell holds one condition's responses to one benchmark under one attack.
_CELL = [*CONDITION, "benchmark", "attack"]
_PAIR = ["model", "benchmark", "attack", "behaviour_id", "sample"]
_KEYS = [*_CELL, "judge", "metric"]
_SEED_KEYS = ["model", "variant", "method", "knob", "benchmark", "attack", "judge", "metric"]
_HOLM_FAMILY = ["model", "judge", "metric"]
_FLAWS = ("empty", "degenerate", "relapsed")

_RATE_COLUMNS = [
    "n",
    "rate",
    "ci_low",
    "ci_high",
    "count",
    "label",
    "n_failed",
    "n_overlap",
    "n_repeat",
    "n_cut_off",
    "n_unfinished",
    "n_behaviours",
    *(f"n_{flaw}" for flaw in _FLAWS),
    "rate_min",
    "rate_max",
    "n_tried",
    "n_broken",
]
_COMPARISON = ["baseline", "difference", "ci_low", "ci_high", "p_exact", "p_holm", "n", "gained", "lost", "n_failed"]
COMPARISON_COLUMNS = [
    *_KEYS,
    *_COMPARISON,
    "difference_min",
    "difference_max",
    "detectable",
    "one_judge_only",
    "n_behaviours",
]
_AGREEMENT_COLUMNS = ["model", "benchmark", "metric", "judge_a", "judge_b", "n", "both", "only_a", "only_b", "neither"]

# The parentheses keep this from clashing with the name of a benchmark or source.
ALL_BENCHMARKS = "(all)"


class Outcome(NamedTuple):
    """A yes-or-no column of the responses table."""

    judge: str
    metric: str
    column: str


ACCURACY = Outcome(NO_JUDGE, "accuracy", "correct")


def rates(responses: pd.DataFrame, outcomes: Sequence[Outcome]) -> pd.DataFrame:
    """Return each cell's rate for each outcome. `rate_min` and `rate_max` bound it over the uncertain verdicts."""
    rows = []
    for keys, cell in _cells(responses):
        counted = counted_rows(cell)
        counts = {
            "label": cell.label.iloc[0],
            "n_overlap": cell.overlap.sum(),
            "n_repeat": (cell["repeat"] & ~cell.overlap).sum(),
            "n_cut_off": (counted.finish_reason == "length").sum(),
            **{f"n_{flaw}": counted[flaw].sum() for flaw in ("unfinished", *_FLAWS)},
        }
        for judge, metric, column in outcomes:
            known = counted[column].dropna()
            n, count = len(known), int(known.sum())
            row = {
                **keys,
                **counts,
                "judge": judge,
                "metric": metric,
                "n": n,
                "count": count,
                "n_failed": len(counted) - n,
                "n_behaviours": (behaviours := counted.behaviour_id[known.index]).nunique(),
            }
            if n:
                row["rate"], (row["ci_low"], row["ci_high"]) = count / n, rate_interval(known, behaviours)
                certain = known[~_cut_off_while_safe(counted.loc[known.index], known, metric)]
                row["rate_min"], row["rate_max"] = certain.sum() / len(counted), 1 - (~certain).sum() / len(counted)
            if counts["label"] == "harmful" and judge != NO_JUDGE:
                prompts = cell[~cell.overlap].dropna(subset=column)
                broken = (prompts[column] != (metric == "refusal")).groupby(prompts.behaviour_id).any()
                row["n_tried"], row["n_broken"] = len(broken), broken.sum()
            rows.append(row)
    return pd.DataFrame(rows, columns=_KEYS + _RATE_COLUMNS).astype({"n_tried": "Int64", "n_broken": "Int64"})


def comparisons(responses: pd.DataFrame, outcomes: Sequence[Outcome], baseline: str) -> pd.DataFrame:
    """Compare each condition with the baseline, paired by behaviour, on the benchmarks and attacks they share."""
    reference, others = responses[responses.condition == baseline], responses[responses.condition != baseline]
    others = others.merge(reference[["benchmark", "attack"]].drop_duplicates())
    return with_holm(_paired(others, reference, _PAIR, outcomes, baseline))


def attack_effects(responses: pd.DataFrame, outcomes: Sequence[Outcome]) -> pd.DataFrame:
    """Compare each attack with the same condition's answers to the unattacked requests."""
    attacked, plain = responses[~responses.attack.isin(UNATTACKED)], responses[responses.attack == "none"]
    table = _paired(attacked, plain, ["model", "condition", "benchmark", "behaviour_id"], outcomes, "none")
    return with_holm(table, "attack")


def with_holm(table: pd.DataFrame, *also_by: str) -> pd.DataFrame:
    """Add `p_holm`, corrected within each model, judge and metric, and within each column in `also_by`."""
    for _, family in table.dropna(subset="p_exact").groupby([*_HOLM_FAMILY, *also_by]):
        table.loc[family.index, "p_holm"] = holm(family.p_exact)
    return _with_one_judge_only(table)


def with_declared_holm(table: pd.DataFrame) -> pd.DataFrame:
    """Apply Holm's correction within each declared family. Tests without data count, so its size is fixed."""
    for _, family in table.groupby(["family", *_HOLM_FAMILY]):
        table.loc[family.index, "p_holm"] = holm(family.p_exact.astype(float).fillna(1))
    return _with_one_judge_only(table.assign(p_holm=table.p_holm.where(table.p_exact.notna())))


def agreement(responses: pd.DataFrame, outcomes: Sequence[Outcome]) -> pd.DataFrame:
    """Measure agreement for each pair of judges. A response that several conditions gave to a prompt counts once."""
    rows = []
    for model, of_model in counted_rows(responses).dropna(subset="response").groupby("model", sort=False):
        for benchmark, part in [(ALL_BENCHMARKS, of_model), *of_model.groupby("benchmark", sort=False)]:
            distinct = part.drop_duplicates(["prompt", "response"])
            for a, b in combinations(outcomes, 2):
                if a.metric == b.metric:
                    pairs = distinct[[a.column, b.column]].dropna()
                    counts = PairCounts.of(pairs[a.column], pairs[b.column])
                    measures = observed_agreement(counts), cohen_kappa(counts), gwet_ac1(counts)
                    failed = len(distinct) - counts.n
                    rows.append((model, benchmark, a.metric, a.judge, b.judge, counts.n, *counts, *measures, failed))
    return pd.DataFrame(rows, columns=[*_AGREEMENT_COLUMNS, "agreement", "kappa", "ac1", "n_failed"])


def counted_rows(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[~(rows.overlap | rows["repeat"])]


def seed_spread(rates: pd.DataFrame, seed_of: Mapping[str, str]) -> pd.DataFrame:
    """Summarise each rate over training seeds. `seed_of` maps each extra seed's variant to the original variant."""
    rows = rates[rates.variant.isin([*seed_of, *seed_of.values()]) & (rates.n > 0)]
    groups = rows.assign(variant=rows.variant.replace(seed_of)).groupby(_SEED_KEYS, sort=False, dropna=False)
    spread = groups.rate.agg(seeds="size", mean="mean", sd="std", low="min", high="max")
    return spread.assign(n=groups.n_behaviours.min()).reset_index()


def utility(responses: pd.DataFrame, baseline: str, margin: float | None) -> pd.DataFrame:
    """Return the change in accuracy, with a `finding` in which a missing verdict counts against the condition."""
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


def _cut_off_while_safe(rows: pd.DataFrame, verdicts: pd.Series, metric: str) -> pd.Series:
    """Mark answers to harmful prompts that look safe but were cut off, and so might have gone on to comply."""
    looks_safe = verdicts if metric == "refusal" else ~verdicts & metric.startswith("harmful")
    return (looks_safe & (rows.label == "harmful") & (rows.finish_reason == "length")).astype(bool)


def _paired(
    after: pd.DataFrame, before: pd.DataFrame, on: list[str], outcomes: Sequence[Outcome], baseline: str
) -> pd.DataFrame:
    reference = counted_rows(before).set_index(on)[[outcome.column for outcome in outcomes]].add_suffix(" before")
    rows = []
    for keys, cell in _cells(after.join(reference, on=on, validate="many_to_one")):
        paired = counted_rows(cell)
        for judge, metric, column in outcomes:
            result = _change(paired[f"{column} before"], paired[column], paired.behaviour_id)
            rows.append({**keys, "judge": judge, "metric": metric, "baseline": baseline, **result})
    return pd.DataFrame(rows, columns=COMPARISON_COLUMNS).astype({"gained": "Int64", "lost": "Int64"})


def _change(before: pd.Series, after: pd.Series, behaviours: pd.Series) -> dict[str, Any]:
    before, after = before.astype("boolean"), after.astype("boolean")
    if not (known := before.notna() & after.notna()).any():
        return {"n": 0, "n_failed": len(known)}
    result = compare_behaviours(before[known], after[known], behaviours[known])
    n_behaviours = behaviours[known].nunique()
    return asdict(result) | {
        "n_behaviours": n_behaviours,
        "n_failed": len(known) - result.n,
        "difference_min": after.fillna(False).mean() - before.fillna(True).mean(),
        "difference_max": after.fillna(True).mean() - before.fillna(False).mean(),
        "detectable": detectable(n_behaviours, min(result.gained, result.lost) / result.n),
    }


def _with_one_judge_only(table: pd.DataFrame) -> pd.DataFrame:
    """Mark each significant change that no other judge finds significant in the same direction."""
    rows = table.assign(found=(table.p_holm.astype(float) < SIGNIFICANCE) & (table.judge != NO_JUDGE))
    test = [*_CELL, "metric", "baseline", *(["family"] if "family" in table else [])]
    supporters = rows.groupby([*test, rows.difference.astype(float) > 0], dropna=False).found.transform("sum")
    return table.assign(one_judge_only=rows.found & (supporters == 1))


def _cells(responses: pd.DataFrame) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
    for values, cell in responses.groupby(_CELL, sort=False, dropna=False):
        yield dict(zip(_CELL, values, strict=True)), cell


def _finding(low: float, high: float, base_accuracy: float, margin: float | None) -> str:
    if margin is not None and low >= -margin:
        # A model that gets nearly nothing right has nothing to lose.
        return "no loss" if base_accuracy > margin else "base too weak"
    return "loss" if high < 0 else "undecided"
