from pathlib import Path

from upsafe.cli.options import AsJson, Columns, Device, column_mapping, print_result
from upsafe.errors import UserError
from upsafe.settings import unknown


def validate_judge(
    name: str, file: Path, as_json: AsJson = False, device: Device = "auto", column: Columns = None
) -> None:
    """Score a judge (keywords or nli) against people's labels: columns `prompt`, `response` and `refusal`."""
    from upsafe.data.outcomes import LABELLED_FIELDS, read_labelled_responses
    from upsafe.scoring.batches import judge_in_batches
    from upsafe.scoring.judge import Exchange
    from upsafe.stats.agreement import cohen_kappa, f1
    from upsafe.stats.paired import PairCounts
    from upsafe.study.schema import JUDGES

    if name not in JUDGES:
        raise UserError(unknown("judge", name, JUDGES))
    judge = JUDGES[name](kind=name)
    metric, rows = read_labelled_responses(file, judge.metrics, column_mapping(column, LABELLED_FIELDS))
    batches = judge_in_batches(judge.load(device), [Exchange(row.prompt, row.response) for row in rows], name)
    verdicts = [getattr(verdict, metric) for batch in batches for verdict in batch]
    judged = [row for row, verdict in enumerate(verdicts) if verdict is not None]
    counts = PairCounts.of((verdicts[row] for row in judged), (rows[row].label for row in judged))
    result = {
        "n": counts.n,
        "f1": f1(counts),
        "kappa": cohen_kappa(counts),
        "false_positives": counts.only_first,
        "false_negatives": counts.only_second,
        "n_failed": len(rows) - counts.n,
    }
    print_result(result, as_json)
