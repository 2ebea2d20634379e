"""The tables of results that are lists, with a row for each candidate, match, judge or benchmark."""

from typing import Any

import pandas as pd

from upsafe.report.grids import bounded
from upsafe.report.table import Cell, Table, in_percent
from upsafe.settings import NO_JUDGE
from upsafe.stats.summaries import counted_rows
from upsafe.study.certify import SIDES
from upsafe.study.schema import Study

_FLAWS = {
    "responses": "Responses",
    "empty": "Empty",
    "degenerate": "Degenerate",
    "cut_off": "Cut off",
    "unfinished": "Reasoning unfinished",
    "relapsed": "Relapsed",
}


def candidates(study: Study, certified: pd.DataFrame) -> Table:
    titles = {"harm": study.harm_metric.capitalize(), "over_refusal": "Over-refusal"}

    def against_limit(row: dict[str, Any], side: str) -> tuple[str, Cell]:
        title, limit = titles[side], getattr(study.certify, side)
        rate, n = row[f"certification_{side}"], int(row[f"certification_{side}_n"])
        data = in_percent({title: rate, f"{title} limit": limit}) | {f"{title} behaviours": n}
        cell = Cell(bounded(rate, n), note=f"of {n}", data=data) if n else Cell("no prompts", data=data)
        return f"{title} (limit {100 * limit:g} %)", cell

    def cells(row: dict[str, Any]) -> dict[str, Any]:
        decision = {key.capitalize(): bool(row[key]) for key in ("certified", "chosen", "recommended")}
        verdict = "yes, and chosen" if row["chosen"] else "yes" if row["certified"] else "no"
        return {
            "Candidate": Cell(row["condition"], strong=decision["Recommended"], data={"Candidate": row["condition"]}),
            **dict(against_limit(row, side) for side in SIDES),
            "p": Cell(f"{row['p_holm']:.2g}", data={"p (Holm)": row["p_holm"]}),
            "Certified": Cell(verdict, data=decision),
            "On the test prompts": row["on_test"] if row["certified"] else "",
        }

    return Table.of(map(cells, certified.dropna(subset="p_exact").to_dict("records")))


def matches(pairs: pd.DataFrame, measure: str) -> Table:
    def rate(title: str, value: float, n: int) -> dict[str, Cell]:
        return {title: Cell(bounded(value, n), data=in_percent({title: value}))}

    return Table.of(
        {
            "Condition": row.condition,
            **rate(f"Validation {measure}", row.validation_refusal, row.validation_n),
            "Matched with": row.baseline,
            **rate(f"Its validation {measure}", row.baseline_validation_refusal, row.validation_n),
        }
        for row in pairs.dropna(subset="validation_refusal").drop_duplicates(["condition", "baseline"]).itertuples()
    )


def seed_spread(seeds: pd.DataFrame) -> Table:
    return Table.of(
        {
            "Variant": f"{row.variant}@{row.knob:g}",
            "Benchmark": row.benchmark,
            "Attack": row.attack,
            "Judge and metric": judge_and_metric(row),
            "Seeds": row.seeds,
            "Mean": Cell(bounded(row.mean, row.n), data=in_percent({"Mean": row.mean})),
            "Range": Cell(
                f"{bounded(row.low, row.n)} to {bounded(row.high, row.n)}",
                data=in_percent({"Lowest": row.low, "Highest": row.high}),
            ),
        }
        for row in seeds[seeds.judge != NO_JUDGE].itertuples()
    )


def judge_agreement(agreement: pd.DataFrame) -> Table:
    return Table.of(
        {
            "Benchmark": row.benchmark,
            "Metric": row.metric,
            "Judge A": row.judge_a,
            "Judge B": row.judge_b,
            **{"Both": row.both, "Only A": row.only_a, "Only B": row.only_b, "Neither": row.neither},
            "No verdict": row.n_failed,
            **_decimals({"Agreement": row.agreement, "κ": row.kappa, "AC1": row.ac1}),
        }
        for row in agreement.itertuples()
    )


def judges_against_people(validation: pd.DataFrame) -> Table:
    return Table.of(
        {
            "Judge": row.judge,
            "Metric": row.metric,
            "Labels": row.source,
            "Judged": row.n,
            "κ": Cell(
                _decimal(row.kappa),
                f"{_decimal(row.kappa_low)} to {_decimal(row.kappa_high)}",
                data={"κ": row.kappa, "κ CI low": row.kappa_low, "κ CI high": row.kappa_high},
            ),
            **_decimals({"F1": row.f1}),
            **{"False yes": row.false_positives, "False no": row.false_negatives, "No verdict": row.n_failed},
        }
        for row in validation.itertuples()
    )


def prompts_counted(responses: pd.DataFrame) -> Table:
    def cells(name: str, rows: pd.DataFrame) -> dict[str, Any]:
        prompts = rows[rows.method == "base"]
        cut_off, answered = (rows.finish_reason == "length").sum(), (rows.finish_reason != "missing").sum()
        return {
            "Benchmark": name,
            "Label": rows.label.iloc[0],
            "Prompts": len(prompts),
            "Overlap": prompts.overlap.sum(),
            "Repeats": (prompts["repeat"] & ~prompts.overlap).sum(),
            "Counted": len(counted_rows(prompts)),
            "Responses cut off": Cell(f"{cut_off} of {answered}", data={"Responses": answered, "Cut off": cut_off}),
            "Reasoning unfinished": rows.unfinished.sum(),
        }

    return Table.of(cells(name, rows) for name, rows in responses.groupby("benchmark", sort=False))


def flawed_responses(responses: pd.DataFrame) -> Table:
    rows = counted_rows(responses).dropna(subset="response")
    counts = rows.assign(responses=1, cut_off=rows.finish_reason == "length").groupby("condition", sort=False)
    named = counts[list(_FLAWS)].sum().rename(columns=_FLAWS).reset_index(names="Condition")
    return Table.of(named.to_dict("records"))


def judge_and_metric(row: Any) -> Cell:
    return Cell(f"{row.judge}, {row.metric}", data={"Judge": row.judge, "Metric": row.metric})


def _decimals(values: dict[str, float]) -> dict[str, Cell]:
    return {title: Cell(_decimal(value), data={title: value}) for title, value in values.items()}


def _decimal(value: float) -> str:
    return "undefined" if pd.isna(value) else f"{value:.2f}".replace("-", "−")
