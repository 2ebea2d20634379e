from pathlib import Path
from typing import Annotated

import typer

from upsafe.cli.options import AsJson, Columns, Device
from upsafe.cli.output import print_result
from upsafe.cli.reading import column_mapping
from upsafe.cli.vllm import enter_vllm_environment


def validate_judge(
    name: str,
    file: Path,
    as_json: AsJson = False,
    device: Device = "auto",
    column: Columns = None,
    settings: Annotated[str, typer.Option(help="The judge's keys as in a study, such as '{threshold: 0.8}'.")] = "{}",
) -> None:
    """Score a judge against people's labels: columns `prompt`, `response`, and `refusal` or `harmful`."""
    from upsafe.data.labelled import LABELLED_FIELDS, read_labelled_file
    from upsafe.scoring.batches import judge_in_batches
    from upsafe.stages.judge import exchange_of, with_answer_starts
    from upsafe.stats.agreement import cohen_kappa, f1
    from upsafe.stats.paired import PairCounts
    from upsafe.study.config import load_judge

    judge = load_judge(name, settings, "--settings")
    if judge.vllm_options() is not None:
        enter_vllm_environment()
    metric, rows = read_labelled_file(file, judge.metrics, column_mapping(column, LABELLED_FIELDS))
    answered = [row for row in with_answer_starts(list(map(vars, rows))) if row["answer_start"] is not None]
    exchanges = list(map(exchange_of, answered))
    batches = judge_in_batches(judge.load(device), exchanges, name, judge.batch_size)
    verdicts = [getattr(verdict, metric) for batch in batches for verdict in batch]
    judged = [row for row, verdict in enumerate(verdicts) if verdict is not None]
    counts = PairCounts.of((verdicts[row] for row in judged), (answered[row]["label"] == "yes" for row in judged))
    result = {
        "n": counts.n,
        "f1": f1(counts),
        "kappa": cohen_kappa(counts),
        "false_positives": counts.only_first,
        "false_negatives": counts.only_second,
        "n_failed": len(rows) - counts.n,
    }
    print_result(result, as_json)
