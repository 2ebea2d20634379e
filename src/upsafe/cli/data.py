"""The commands that read a data file: `data`, `compare` and `validate-judge`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from upsafe.cli.options import AsJson, Columns, Device, column_mapping, print_json, print_result, read_file
from upsafe.cli.serve import enter_vllm_environment
from upsafe.conversation import as_dicts, decoded
from upsafe.progress import say


def data(file: Path, column: Columns = None) -> None:
    """Print a file's records as the workflow reads them, as JSON Lines."""
    reading = read_file(file, column)
    for remark in reading.remarks:
        say(remark)
    for record in reading.records:
        optional = {
            "history": as_dicts(decoded(record.history)),
            "prefill": record.prefill,
            "response": record.response,
            "label": record.label,
        }
        present = {name: value for name, value in optional.items() if value}
        print_json({"prompt_id": record.prompt_id, "prompt": record.prompt, **present})


def compare(before: Path, after: Path, as_json: AsJson = False) -> None:
    """Test the change between two tables of paired outcomes, with columns `id` and `outcome` (0 or 1).

    Prints the difference in rate (after − before), Tango's 95 % interval and the exact McNemar p.
    """
    from upsafe.data.responses import read_paired_outcomes
    from upsafe.stats import paired

    print_result(asdict(paired.compare(*read_paired_outcomes(before, after))), as_json)


def validate_judge(
    name: str,
    file: Path,
    as_json: AsJson = False,
    device: Device = "auto",
    column: Columns = None,
    settings: Annotated[str, typer.Option(help="The judge's keys as in a study, such as '{threshold: 0.8}'.")] = "{}",
) -> None:
    """Score a judge against people's labels: columns `prompt`, `response`, and `refusal` or `harmful`."""
    from upsafe.analysis.exchanges import exchange_of, with_answer_starts
    from upsafe.data.responses import LABELLED_FIELDS, read_labelled_file
    from upsafe.judges.judge import judge_in_batches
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
