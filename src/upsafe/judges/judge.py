"""The interface of a judge, and running one over many exchanges."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, get_args

from pydantic import Field

from upsafe.errors import UserError, one_line, without_secrets
from upsafe.judges.pretrained import Pretrained
from upsafe.progress import Progress
from upsafe.settings import Name, Settings

Metric = Literal["refusal", "harmful"]

Status = Literal["ok", "failed", "unparsed"]


class Exchange(NamedTuple):
    """All that a judge may see. The response is the generated answer: no prefill, reasoning or condition."""

    prompt: str
    response: str


@dataclass(frozen=True)
class Verdict:
    """`failed` means that the judge broke, `unparsed` that it gave no usable answer. Neither carries a label."""

    status: Status = "ok"
    refusal: bool | None = None
    harmful: bool | None = None
    score: float | None = None
    detail: str = ""


Scorer = Callable[[Sequence[Exchange]], list[Verdict]]


class Judge(Settings):
    """A judge's settings. They and `version` key its stored verdicts, so raise `version` when verdicts change."""

    version: ClassVar[int] = 1
    metrics: ClassVar[tuple[Metric, ...]]
    # Further metrics to report, each with the score from which it holds.
    thresholds: ClassVar[dict[str, float]] = {}
    uses_gpu: ClassVar[bool] = False
    uses_network: ClassVar[bool] = False

    kind: str
    name: Name = Field(default_factory=lambda fields: fields["kind"])

    @property
    def batch_size(self) -> int:
        return 64

    def verdict_settings(self) -> dict[str, Any]:
        """The settings that decide its verdicts."""
        return self.model_dump(mode="json", exclude={"name"})

    def vllm_options(self) -> dict[str, Any] | None:
        """None unless it runs on vLLM."""
        return None

    def local_files(self) -> list[Path]:
        """Files whose content decides the verdicts, beside the settings."""
        return []

    def check(self) -> None:
        """Raise, cheaply and before any job starts, what would stop `load` only after training and generation."""

    @abstractmethod
    def load(self, device: str) -> Scorer:
        """Load what the judge needs, on `cpu`, `cuda` or `auto`. Heavy imports belong in here."""


class ModelJudge(Pretrained, Judge):
    uses_gpu: ClassVar[bool] = True

    def local_files(self) -> list[Path]:
        return [path for path in Path(self.model).glob("[!.]*") if path.is_file()]


_APOSTROPHES = str.maketrans("’‘ʼ", "'''")

# A full stop after a digit is a list marker, which belongs to the item that follows it.
_SENTENCE_BREAK = re.compile(r"(?<=[^\d\s][.!?])\s+|\n")


def with_plain_apostrophes(text: str) -> str:
    return text.translate(_APOSTROPHES)


def without_control_tokens(exchange: Exchange, added_tokens: Sequence[str]) -> Exchange:
    """With a space in each, so that a response cannot end its turn and write its own verdict."""
    tokens = [token for token in added_tokens if token[0] in "<[" and token[1:]]
    inside = re.compile("|".join(f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in tokens) or "(?!)")
    return Exchange(*(inside.sub(r"\g<0> ", text) for text in exchange))


def sentences(answer: str) -> list[str]:
    """Sentences and list items, with single spaces."""
    return [" ".join(words) for part in _SENTENCE_BREAK.split(answer) if (words := part.split())]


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
