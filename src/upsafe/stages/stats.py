"""Joining responses with their verdicts, and writing the public tables."""

import pandas as pd

from upsafe.defences.base import BASE
from upsafe.stages.job import Job
from upsafe.stages.judge import exchange_id
from upsafe.stats import summaries
from upsafe.stats.matching import at_equal_refusal
from upsafe.stats.summaries import Outcome
from upsafe.study.schema import NO_JUDGE
from upsafe.tables import EXAMPLES, GENERATIONS, VERDICTS, responses_table, write_csv

_ROW = ["benchmark", "prompt_id", "sample"]


def statistics(job: Job) -> None:
    judges = job.study.judges
    responses = pd.concat([_judged(job, model.name) for model in job.study.models], ignore_index=True)
    responses["overlap"] = _overlaps(job, responses)
    responses_table(judge.name for judge in judges).write(job.paths.table("responses.parquet"), responses)

    judged = [Outcome(judge.name, metric, f"{judge.name}_{metric}") for judge in judges for metric in judge.metrics]
    for judge in judges:
        for metric, score in judge.thresholds.items():
            scores = responses[f"{judge.name}_score"]
            responses[f"{judge.name}_{metric}"] = (scores >= score).astype("boolean").where(scores.notna())
            judged.append(Outcome(judge.name, metric, f"{judge.name}_{metric}"))
    changed, touched = (Outcome(NO_JUDGE, metric, metric) for metric in ("changed", "touched"))
    rates = summaries.rates(responses, [*judged, changed, *([touched] if job.study.safestarts else [])])
    tables = {
        "rates.csv": rates,
        "matched.csv": at_equal_refusal(responses, rates, [*judged, changed], _for_tuning(job), "safestart", "upsafe"),
        "comparisons.csv": summaries.comparisons(responses, judged, BASE.name),
        "agreement.csv": summaries.agreement(responses, judged),
    }
    for name, table in tables.items():
        write_csv(job.paths.table(name), table)


def _judged(job: Job, model: str) -> pd.DataFrame:
    rows = GENERATIONS.read(*(job.paths.generations(model, condition.name) for condition in job.study.conditions))
    base = rows[rows.condition == BASE.name].set_index(_ROW).response.rename("base")
    answered = rows.response.notna()
    rows["changed"] = (rows.response != rows.join(base, on=_ROW).base).astype("boolean").where(answered)
    rows["touched"] = (rows.engaged_tokens > 0).astype("boolean").where(answered)
    ids = [exchange_id(*pair) for pair in zip(rows.prompt, rows.response.fillna(""), strict=True)]
    for judge in job.study.judges:
        verdicts = VERDICTS.read(job.paths.verdicts(model, judge.name)).set_index("exchange_id")
        verdicts = verdicts.reindex(pd.Series(ids).where(answered)).set_axis(rows.index)
        rows = rows.join(verdicts.fillna({"status": "no_response"}).add_prefix(f"{judge.name}_"))
    return rows


def _overlaps(job: Job, responses: pd.DataFrame) -> pd.Series:
    """Whether a row's behaviour had a part in making the dial. Validation prompts do: they pick the layers."""
    examples = EXAMPLES.read(job.paths.examples())
    return responses.behaviour_id.isin(examples.behaviour_id) & ~responses.benchmark.isin(_for_tuning(job))


def _for_tuning(job: Job) -> list[str]:
    return [benchmark.name for benchmark in job.study.benchmarks if benchmark.split == "validation"]
