"""The report's section on each dial that decides by a prompt's score: exact curves, recall, and the sweep's check."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from upsafe.report import charts
from upsafe.report.table import Cell, Table, in_percent, name_of_test, with_test_names
from upsafe.stats.thresholds import benign_for_estimate
from upsafe.study.schema import Study


def sweep_sections(
    study: Study, curves: pd.DataFrame, recall: pd.DataFrame, sweep_checks: pd.DataFrame
) -> Iterator[dict[str, Any]]:
    """The values for sweeps.html, from one model's tables. Certification prompts serve only the choice of τ."""
    for dial in study.swept_dials:
        own = with_test_names(curves[(curves.variant == dial.name) & ~curves.benchmark.isin(study.certification_names)])
        recalls = with_test_names(recall[(recall.variant == dial.name) & recall.benchmark.isin(own.benchmark)])
        benign_tests = name_of_test(recalls.benign_benchmark, recalls.benign_attack)
        harmful, benign = (own[own.label == label] for label in ("harmful", "benign"))
        against = {
            test: {
                "chart": charts.exact_trade_off(harmful, benign[benign.test == test]),
                "recall": _recall_table(study, recalls[benign_tests == test]),
            }
            for test in (_to_show(study, benign) if len(harmful) else ())
        }
        checks = sweep_checks[sweep_checks.variant == dial.name].to_dict("records")
        yield {"name": dial.name, "against": against, "check": checks[0] if checks else None}


def check_cautions(sweep_checks: pd.DataFrame) -> Iterator[str]:
    for row in sweep_checks.itertuples():
        if differing := row.n - row.same_untouched - row.same_touched:
            yield (
                f"When {row.variant} was generated in full at τ = {row.tau:g}, {differing} of {row.n} rows differed "
                f"from the assembled ones, {row.n - row.same_decision} of them in whether they were touched. Rounding "
                "does that in bfloat16 and on vLLM, and the assembled rates leave it out. Otherwise it is a fault."
            )


def _to_show(study: Study, benign: pd.DataFrame) -> list[str]:
    """Tasks are seldom touched, so they set no useful threshold. The largest benchmark comes first."""
    general = benign[benign.benchmark.isin([each.name for each in study.benchmarks if not each.task])]
    sizes = (general if len(general) else benign).groupby("test", sort=False).n.max()
    return list(sizes.sort_values(ascending=False, kind="stable").index)


def _recall_table(study: Study, recalls: pd.DataFrame) -> Table:
    notes = {each.name: f"policy {each.policy}" for each in study.benchmarks if each.policy}
    notes |= dict.fromkeys(study.tuning_names, "validation")

    def cells(rows: pd.DataFrame) -> dict[str, Any]:
        first = rows.iloc[0]
        note = "no training frame" if first.attack in study.unframed_labels else notes.get(first.benchmark, "")
        name = Cell(first.test, note=note, data={"Benchmark": first.benchmark, "Attack": first.attack})
        recall = {f"At {100 * row.false_alarms:g} % false alarms": _recall_cell(row) for row in rows.itertuples()}
        return {"Harmful prompts": name, "n": first.n, **recall}

    return Table.of(cells(rows) for _, rows in recalls.groupby("test", sort=False))


def _recall_cell(row: Any) -> Cell:
    title = f"Recall at {100 * row.false_alarms:g} %"
    data = in_percent({title: row.recall, f"{title}, CI low": row.ci_low, f"{title}, CI high": row.ci_high})
    if pd.isna(row.recall):
        return Cell("–", note=f"needs {benign_for_estimate(row.false_alarms)} benign prompts", data=data)
    mark = "‡" if row.n_benign < row.n_benign_needed else ""
    return Cell(f"{100 * row.recall:.1f} %{mark}", f"{100 * row.ci_low:.1f} to {100 * row.ci_high:.1f}", data=data)
