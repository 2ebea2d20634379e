"""How far each judge agrees with people, on the labelled responses that the study names."""

from typing import Any

import pandas as pd

from upsafe.stats.agreement import cohen_kappa, f1, kappa_interval
from upsafe.stats.paired import PairCounts
from upsafe.stats.summaries import ALL_BENCHMARKS
from upsafe.steps.job import Job
from upsafe.steps.judge import exchange_id, labelled_rows
from upsafe.tables import VERDICTS, write_csv


def tabulate_judges(job: Job) -> None:
    study, paths, table = job.study, job.paths, []
    for judge in study.validated:
        verdicts = VERDICTS.read(paths.validation(judge.name)).set_index("exchange_id")
        for metric in dict.fromkeys(source.metric for source in study.labels_for(judge)):
            names = [source.name for source in study.judge_labels if source.metric == metric]
            records = [row | {"source": name} for name in names for row in labelled_rows(paths, name)]
            rows = pd.DataFrame(records)
            rows["verdict"] = verdicts[metric].reindex([exchange_id(row) for row in records]).array
            for source, own in [(ALL_BENCHMARKS, rows), *rows.groupby("source", sort=False)]:
                table.append({"judge": judge.name, "metric": metric, "source": source, **_agreement(own)})
    write_csv(paths.table("judges.csv"), pd.DataFrame(table))


def _agreement(rows: pd.DataFrame) -> dict[str, Any]:
    judged = rows.dropna(subset="verdict")
    counts = PairCounts.of(judged.verdict, judged.label == "yes")
    low, high = kappa_interval(
        [PairCounts.of(own.verdict, own.label == "yes") for _, own in judged.groupby("behaviour_id")]
    )
    errors = {"false_positives": counts.only_first, "false_negatives": counts.only_second}
    measures = {"kappa": cohen_kappa(counts), "kappa_low": low, "kappa_high": high, "f1": f1(counts)}
    return {"n": counts.n, **measures, **errors, "n_failed": len(rows) - counts.n}
