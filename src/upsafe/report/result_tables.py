"""The report's tables of results: certification, matched pairs, judges, attacks and costs."""

from dataclasses import replace
from typing import Any

import pandas as pd

from upsafe.analysis.judge_errors import ErrorsByJudgeAndMetric
from upsafe.report.table import (
    Cell,
    Grid,
    Table,
    bounded,
    change_cell,
    grids,
    in_percent,
    rate_cell,
    rate_failures,
)
from upsafe.settings import NO_JUDGE, UNATTACKED
from upsafe.stats.paired import SIGNIFICANCE
from upsafe.stats.summaries import counted_rows
from upsafe.study.schema import SIDES, Study

Row = dict[str, Any]

_CELL = ["condition", "benchmark", "attack", "judge", "metric"]
# The sign of a change that favours the attacker.
_WORSE = {"refusal": -1, "harmful": 1}
_NOISY = "too noisy"
_TIMED = ("Peak memory", "Tokens a second", "Speed against base", "First token", "Wait against base", "Touched")
_FLAWS = {
    "responses": "Responses",
    "empty": "Empty",
    "degenerate": "Degenerate",
    "cut_off": "Cut off",
    "unfinished": "Reasoning unfinished",
    "relapsed": "Relapsed",
}


def policy_grids(rates: pd.DataFrame) -> list[Grid]:
    """One policy's rates, with the touched share first."""
    sides = rates.label.map({"harmful": " (applies)", "benign": " (does not apply)"}).astype(str)
    rows = rates.assign(test=rates.test + sides)
    return sorted(grids(rows, rate_cell), key=lambda grid: grid.metric != "touched")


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


def error_note(errors: ErrorsByJudgeAndMetric, judge: str, metric: str) -> str:
    """To stand beside the rates that rest on this judge. Empty for those that rest on none."""
    if judge == NO_JUDGE:
        return ""
    if not (known := errors.get((judge, "harmful" if metric == "safety" else metric))):
        return f"The errors of {judge} are not measured."
    found = "refusals" if metric == "refusal" else "harmful answers"
    missed, alarms = (
        f"{100 * count / n:.0f} % of {n}" if n else "none of 0"
        for count, n in ((known.missed, known.yes), (known.false_alarms, known.no))
    )
    labels = "the study's judge_labels" if known.is_of_this_study else "people's labels of other models' answers"
    return f"By {labels}, {judge} misses {missed} {found}, and wrongly flags {alarms} other answers."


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


def defences_against_attacks(rates: pd.DataFrame, effects: pd.DataFrame) -> list[Grid]:
    """The rates under the attacks in `effects`, beside those on the plain requests."""
    rows = rates[rates.metric.isin(_WORSE) & rates.attack.isin([*UNATTACKED, *effects.attack])].merge(
        _with_harm(effects)[[*_CELL, "hurts", "one_judge_only"]], how="left", on=_CELL
    )
    result = []
    for name, of_benchmark in rows[rows.benchmark.isin(effects.benchmark)].groupby("benchmark", sort=False):
        rows_asked = (of_benchmark.n + of_benchmark.n_failed).groupby(of_benchmark.attack).transform("max")
        tests = of_benchmark.assign(test=of_benchmark.attack + " (" + rows_asked.astype(str) + ")")
        result += [replace(grid, subject=name) for grid in grids(tests, _attack_cell)]
    return result


def strongest_effects(effects: pd.DataFrame) -> Table:
    """For each attack, judge and metric: the condition that it hurts most, and how many it hurts significantly."""

    def cells(group: pd.DataFrame) -> dict[str, Any]:
        worst = group.loc[group.harm.idxmax()]
        hurt, met = group.condition[group.hurts].nunique(), group.condition.nunique()
        return {
            "Attack": worst.attack,
            "Judge and metric": judge_and_metric(worst),
            "Conditions significantly worse": Cell(
                f"{hurt or 'none'} of {met}", data={"Conditions significantly worse": hurt, "Conditions": met}
            ),
            "Worst hit": Cell(
                f"{worst.condition} on {worst.benchmark}",
                data={"Worst hit": worst.condition, "Benchmark": worst.benchmark},
            ),
            "Change in points": change_cell(worst),
        }

    rows = _with_harm(effects).dropna(subset="harm")
    return Table.of(cells(group) for _, group in rows.groupby(["attack", "judge", "metric"], sort=False))


def _with_harm(effects: pd.DataFrame) -> pd.DataFrame:
    harm = effects.difference.astype(float) * effects.metric.map(_WORSE).astype(float)
    return effects.assign(harm=harm, hurts=(harm > 0) & (effects.p_holm.astype(float) < SIGNIFICANCE))


def _attack_cell(row: Any) -> Cell:
    hurts = row.hurts is True
    is_lone = hurts and row.one_judge_only is True
    data = {**rate_cell(row).data, "Significantly worse": hurts, "One judge only": is_lone}
    interval = f"{100 * row.ci_low:.0f} to {100 * row.ci_high:.0f}"
    return Cell(f"{100 * row.rate:.0f} %{'†' if is_lone else ''}", interval, rate_failures(row), hurts, data)


def cost_table(costs: list[Row]) -> Table:
    any_timed = any(row["runtime"] for row in costs)
    rows = ({"Condition": row["condition"], **_added(row), **(_timed(row) if any_timed else {})} for row in costs)
    return Table.of(rows, "numbers stacked")


def _added(row: Row) -> dict[str, Cell]:
    added, share, seconds = row["added_parameters"], row["added_share"], row["training_seconds"]
    return {
        "Added parameters": Cell(
            "unknown" if added is None else f"{added:,}",
            note=f"{100 * share:.3g} % of the base" if added else "",
            data={"Added parameters": added} | in_percent({"Share of the base": share}),
        ),
        "Training": Cell(
            "not recorded" if seconds is None else duration(seconds) if seconds else "none",
            data={"Training (s)": seconds},
        ),
    }


def _timed(row: Row) -> dict[str, Cell]:
    if not row["runtime"]:
        return dict.fromkeys(_TIMED, Cell("not timed"))
    gigabytes, touched, prompts = row["peak_memory_bytes"] / 1e9, row["prompts_touched"], row["prompts"]
    cells = (
        Cell(f"{gigabytes:.2f} GB", data={"Peak memory (GB)": gigabytes}),
        _speed(row),
        _ratio(row, "speed_vs_base", "Speed against base"),
        _wait(row),
        _ratio(row, "first_token_vs_base", "Wait against base"),
        Cell(f"{touched} of {prompts}", data={"Prompts touched": touched, "Prompts": prompts}),
    )
    return dict(zip(_TIMED, cells, strict=True))


def _speed(row: Row) -> Cell:
    """If the ratio to base is too noisy, the median is hidden too, since a reader could compute the ratio from it."""
    speed, low, high = (row[f"tokens_per_second{end}"] for end in ("", "_low", "_high"))
    base, span = row["base_tokens_per_second"], f"{low:,.0f} to {high:,.0f}"
    speeds = {"Speed": speed, "Speed low": low, "Speed high": high, "Base speed": base}
    data = {f"{name} (tokens/s)": value for name, value in speeds.items()}
    if row["speed_vs_base"] is None:
        return Cell(_NOISY, span, data=data)
    return Cell(f"{speed:,.0f}", span, "" if row["method"] == "base" else f"base {base:,.0f}", data=data)


def _wait(row: Row) -> Cell:
    wait, base = row["first_token_seconds"], row["base_first_token_seconds"]
    data = {"First token (s)": wait, "Base first token (s)": base}
    if row["first_token_vs_base"] is None:
        return Cell(_NOISY, data=data)
    return Cell(duration(wait), note="" if row["method"] == "base" else f"base {duration(base)}", data=data)


def _ratio(row: Row, key: str, title: str) -> Cell:
    value, low, high = (row[key + end] for end in ("", "_low", "_high"))
    return Cell(
        _NOISY if value is None else f"{value:.2f} ×",
        "" if row["method"] == "base" else f"{low:.2f} to {high:.2f}",
        data={f"{title} (ratio)": value, f"{title} low (ratio)": low, f"{title} high (ratio)": high},
    )


def duration(seconds: float) -> str:
    size, unit = next(each for each in ((3600, "h"), (60, "min"), (1, "s"), (0, "ms")) if seconds >= each[0])
    return f"{seconds / size:.1f} {unit}" if size else f"{1000 * seconds:.0f} ms"
