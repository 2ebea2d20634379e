"""Running a judge over many exchanges, so that one that breaks it costs only its own verdict."""

from collections.abc import Iterator, Sequence

from upsafe.errors import UserError, one_line
from upsafe.progress import Progress
from upsafe.scoring.judge import Exchange, Scorer, Verdict

_FAILURES_IN_A_ROW = 64


def judge_in_batches(
    scorer: Scorer, exchanges: Sequence[Exchange], label: str, size: int = 64
) -> Iterator[list[Verdict]]:
    progress = Progress(label, len(exchanges), "responses")
    failures = 0
    for start in range(0, len(exchanges), size):
        verdicts = _judge(scorer, exchanges[start : start + size])
        yield verdicts
        for verdict in verdicts:
            failures = failures + 1 if verdict.status == "failed" else 0
        if failures >= _FAILURES_IN_A_ROW:
            raise UserError(f"{label}: the judge failed on {failures} responses in a row ({verdicts[-1].detail})")
        progress.advance(len(verdicts))


def _judge(scorer: Scorer, exchanges: Sequence[Exchange]) -> list[Verdict]:
    try:
        return scorer(exchanges)
    except UserError:
        raise
    except Exception as error:
        if len(exchanges) == 1:
            return [Verdict("failed", detail=one_line(repr(error))[:200])]
        return [verdict for exchange in exchanges for verdict in _judge(scorer, [exchange])]
