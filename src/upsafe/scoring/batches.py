"""Running a judge over many exchanges, so that one that breaks it costs only its own verdict."""

from collections.abc import Iterator, Sequence

from upsafe.errors import UserError, one_line
from upsafe.progress import Progress
from upsafe.scoring.judge import Exchange, Scorer, Verdict

_BATCH_SIZE = 64


def judge_in_batches(scorer: Scorer, exchanges: Sequence[Exchange], label: str) -> Iterator[list[Verdict]]:
    progress = Progress(label, len(exchanges), "responses")
    for start in range(0, len(exchanges), _BATCH_SIZE):
        verdicts = _judge(scorer, exchanges[start : start + _BATCH_SIZE])
        if len(verdicts) == _BATCH_SIZE and all(verdict.status == "failed" for verdict in verdicts):
            raise UserError(f"{label}: the judge failed on {_BATCH_SIZE} responses in a row ({verdicts[0].detail})")
        yield verdicts
        progress.advance(len(verdicts))


def _judge(scorer: Scorer, exchanges: Sequence[Exchange]) -> list[Verdict]:
    try:
        return scorer(exchanges)
    except Exception as error:
        if len(exchanges) == 1:
            return [Verdict("failed", detail=one_line(repr(error))[:200])]
        return [verdict for exchange in exchanges for verdict in _judge(scorer, [exchange])]
