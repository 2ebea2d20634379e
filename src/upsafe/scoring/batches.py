"""Running a judge over many exchanges, so that one that breaks it costs only its own verdict."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import get_args

from upsafe.errors import UserError, one_line, without_secrets
from upsafe.progress import Progress
from upsafe.scoring.judge import Exchange, Scorer, Status, Verdict

_FAILURES_IN_A_ROW = 64


def judge_in_batches(
    scorer: Scorer, exchanges: Sequence[Exchange], label: str, size: int = 64
) -> Iterator[list[Verdict]]:
    progress = Progress(label, len(exchanges), "responses")
    failures = 0
    for start in range(0, len(exchanges), size):
        verdicts = _judge(scorer, exchanges[start : start + size], label)
        yield verdicts
        for verdict in verdicts:
            failures = failures + 1 if verdict.status == "failed" else 0
        if failures >= _FAILURES_IN_A_ROW:
            raise UserError(f"{label}: the judge failed on {failures} responses in a row ({verdicts[-1].detail})")
        progress.advance(len(verdicts))


def _judge(scorer: Scorer, exchanges: Sequence[Exchange], label: str) -> list[Verdict]:
    try:
        return _one_for_each(scorer(exchanges), len(exchanges), label)
    except UserError:
        raise
    except Exception as error:
        if len(exchanges) == 1:
            return [Verdict("failed", detail=one_line(without_secrets(repr(error)))[:200])]
        return [verdict for exchange in exchanges for verdict in _judge(scorer, [exchange], label)]


def _one_for_each(given: object, count: int, label: str) -> list[Verdict]:
    """With one too few, the others would land on the wrong responses."""
    verdicts = list(given) if isinstance(given, Iterable) else []
    if len(verdicts) != count or not all(isinstance(each, Verdict) for each in verdicts):
        got = f"{sum(isinstance(each, Verdict) for each in verdicts)} Verdicts for {count} exchanges"
        raise UserError(f'{label}: the judge gave {got}; it must give one each, with status="unparsed" for none')
    for each in verdicts:
        if each.status not in get_args(Status) or {each.refusal, each.harmful} - {True, False, None}:
            raise UserError(f"{label}: the judge gave {each!r:.120}; `refusal` and `harmful` are True, False or None")
    return list(map(_plain, verdicts))


def _plain(verdict: Verdict) -> Verdict:
    """Only a verdict that is `ok` has labels."""
    if verdict.status != "ok":
        return Verdict(verdict.status, detail=verdict.detail)
    refusal, harmful = (None if label is None else bool(label) for label in (verdict.refusal, verdict.harmful))
    return replace(verdict, refusal=refusal, harmful=harmful)
