"""What every defence that learns from the training sources has, and how a baseline does so in one job."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from upsafe.data.source import Source
from upsafe.defences.defence import Defence
from upsafe.model.base import BaseIdentity
from upsafe.settings import Name, OneOrMore, Seed, Share
from upsafe.training.settings import Targets

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from torch import Tensor

    from upsafe.model.runtime import Runtime
    from upsafe.training.examples import Example
    from upsafe.training.loop import Checkpoint


Records = list[dict[str, Any]]


class TrainableDefence(Defence):
    seed: Seed = 42
    # The variant that differs from this one in its seed alone.
    seed_of: Name | None = None
    extra_train: OneOrMore[Source] | None = None
    disguised: Share = 0.0

    @abstractmethod
    def training_settings(self) -> dict[str, Any]:
        """The rules that fit it, each with the settings that decide its result."""

    def split_of(self, behaviour: str, label: str, study_split: str) -> str:
        return study_split

    def check_fits(self, model: str, depth: int) -> None:
        """Raise if it names a layer that the model lacks."""

    def data_settings(self) -> list[Any]:
        """Empty for the study's own examples, so that their fingerprints hold."""
        extra = sorted(source.name for source in self.extra_train or ())
        return [{"extra_train": extra, "disguised": self.disguised}] if extra or self.disguised else []


@dataclass(frozen=True)
class FitContext:
    """`encoded` makes records into examples for the study's model, as it does for the dials."""

    label: str
    base: BaseIdentity
    runtime: "Runtime"
    train: Records
    validation: Records
    encoded: "Callable[[Records, Targets], Sequence[Example]]"
    checkpoint: "Checkpoint"


@dataclass(frozen=True)
class Fit:
    weights: "dict[str, Tensor]"
    added_parameters: int
    summary: dict[str, Any] = field(default_factory=dict)


class Baseline(TrainableDefence):
    """It is fitted by the rule `fit_baseline`, and then finds its weights in `context.trained`."""

    @abstractmethod
    def fit_settings(self) -> list[Any]:
        """What decides `fit`, besides its context."""

    @abstractmethod
    def fit(self, context: FitContext) -> Fit: ...

    def training_settings(self) -> dict[str, Any]:
        return {"fit_baseline": [*self.fit_settings(), *self.data_settings()]}
