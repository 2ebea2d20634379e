"""What every judge is given and what it returns."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import Field

from upsafe.backends.pretrained import Pretrained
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
