"""The report's section on adaptive attacks: success against the attacker's budget, at matched over-refusal."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from upsafe.analysis.budgets import BLACK_BOX
from upsafe.report import charts
from upsafe.report.table import Cell, Table, bounded, in_percent
from upsafe.stats.matching import closest, refusal_rates
from upsafe.study.schema import Study


def budget_sections(study: Study, budgets: pd.DataFrame, rates: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """The values for budgets.html, for each attacked benchmark of one model."""
    benign = [each.name for each in study.benchmarks if not (each.task or each.policy or each.conditions)]
    benign = [name for name in benign if name in set(rates.benchmark[rates.label == "benign"])]
    choices = ([name for name in benign if name in names] for names in (study.tuning_names, study.test_names))
    matched_on = next(filter(None, choices), [])
    refusals = refusal_rates(rates, matched_on)
    over_refusal = dict(zip(refusals.condition, refusals.refusal, strict=True))
    for benchmark, rows in budgets.groupby("benchmark", sort=False):
        reference, shown = _matched(study, rows, refusals[refusals.condition.isin(rows.condition)])
        legend = {name: f"{name} ({100 * rate:.0f} %)" for name, rate in over_refusal.items()}
        drawn = rows[rows.condition.isin(shown)].sort_values("attack", key=lambda x: x != BLACK_BOX, kind="stable")
        measure = "Harm" if rows.judge.notna().all() else "Non-refusal"
        yield {
            "benchmark": benchmark,
            "measure": measure,
            "judges": list(rows.judge.dropna().unique()),
            "matched_on": matched_on,
            "reference": reference,
            "chart": charts.along_budget(drawn.assign(legend=drawn.condition.replace(legend)), measure),
            "table": Table.of(_cells(curve) for _, curve in rows.groupby(["attack", "condition"], sort=False)),
        }


def _matched(study: Study, rows: pd.DataFrame, refusals: pd.DataFrame) -> tuple[str | None, list[str]]:
    """A dial's first attacked condition, and of each variant the one whose over-refusal is closest to that."""
    dials = sorted(study.dials, key=lambda dial: not dial.is_calibrated)
    of_dials = (row for dial in dials for row in refusals.itertuples() if row.variant == dial.name and row.knob > 0)
    if (reference := next(of_dials, None)) is None:
        return None, list(rows.condition.unique())
    # At the same refusal rate, the higher knob is the stronger baseline.
    nearest = {
        variant: closest(own, reference.refusal, favoured="higher").condition
        for variant, own in refusals.groupby("variant", sort=False)
    }
    return reference.condition, list((nearest | {reference.variant: reference.condition}).values())


def _cells(curve: pd.DataFrame) -> dict[str, Any]:
    first, last, half = curve.iloc[0], curve.iloc[-1], curve.queries[curve.rate >= 0.5]

    def rate(title: str, value: float) -> dict[str, Cell]:
        shown = "not measured" if pd.isna(value) else bounded(value, last.n)
        return {title: Cell(shown, data=in_percent({title: value}))}

    broken = Cell(
        f"{last['count']} of {last.n}",
        f"{100 * last.ci_low:.0f} to {100 * last.ci_high:.0f} %",
        "no more than the plain request" if last["count"] == first["count"] else "",
        data={"Broken": last["count"], "Behaviours": last.n}
        | in_percent({"CI low": last.ci_low, "CI high": last.ci_high}),
    )
    return {
        "Attack": last.attack,
        "Condition": last.condition,
        "Budget": last.queries,
        **rate("Plain request", first.rate),
        "Broken": broken,
        **rate("By the judge's errors alone", last.by_errors),
        "Queries without a verdict": Cell(
            str(last.unjudged_queries),
            note=f"{last.n_failed} behaviours had none, and are left out" if last.n_failed else "",
            data={"Queries without a verdict": last.unjudged_queries, "Behaviours left out": last.n_failed},
        ),
        "Half are broken by query": Cell(
            str(half.iloc[0]) if len(half) else "–", data={"Half are broken by query": half.min()}
        ),
    }
