"""Base classes for defences that learn from the study's training data."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from upsafe.data.source import Source
from upsafe.defences.defence import Defence
from upsafe.model.base import BaseIdentity
from upsafe.settings import Name, OneOrMore, Seed, Share
from upsafe.training.frames import FRAMES_VERSION
from upsafe.training.settings import Targets
from upsafe.training.targets import BRIEF_VERSION

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from torch import Tensor

    from upsafe.model.runtime import Runtime
    from upsafe.training.examples import Example
    from upsafe.training.loop import Checkpoint


Records = list[dict[str, Any]]


class TrainableDefence(Defence):
    seed: Seed = 42
    # Set on the copies that a list of seeds creates: the name of the variant with the first seed.
    seed_of: Name | None = None
    extra_train: OneOrMore[Source] | None = None
    # The share of training prompts that are also trained on inside a frame. The default data sets it.
    disguised: Share = 0.0

    @abstractmethod
    def training_settings(self) -> dict[str, Any]:
        """Map the name of each rule that trains this defence to the settings that determine the rule's output."""

    def split_of(self, behaviour: str, label: str, study_split: str) -> str:
        """The split that this defence puts an example in. Override this to hold examples out."""
        return study_split

    def check_fits(self, model: str, depth: int) -> None:
        """Raise `UserError` if the settings name a layer that a model of `depth` layers does not have."""

    def data_settings(self) -> list[Any]:
        """The settings that add training data. Empty if there are none, so that existing fingerprints stay valid."""
        extra = sorted(source.name for source in self.extra_train or ())
        added: dict[str, Any] = {"extra_train": extra, "disguised": self.disguised} if extra or self.disguised else {}
        if self.disguised:
            added["frames_version"] = FRAMES_VERSION
        if getattr(self, "targets", Targets()).refusals == "brief":
            added["brief_version"] = BRIEF_VERSION
        return [added] if added else []


@dataclass(frozen=True)
class FitContext:
    """The inputs of `Baseline.fit`. `encoded` tokenizes records for the study's model, the same way as for a dial."""

    label: str
    base: BaseIdentity
    runtime: "Runtime"
    train: Records
    validation: Records
    encoded: "Callable[[Records, Targets], Sequence[Example]]"
    checkpoint: "Checkpoint"


@dataclass(frozen=True)
class Fit:
    """The result of `Baseline.fit`."""

    weights: "dict[str, Tensor]"
    added_parameters: int
    summary: dict[str, Any] = field(default_factory=dict)


class Baseline(TrainableDefence):
    """A defence trained in one `fit_baseline` job. Its weights are then at `GenerationContext.trained`."""

    @abstractmethod
    def fit_key(self) -> list[Any]:
        """The settings that determine the result of `fit`, apart from its context."""

    @abstractmethod
    def fit(self, context: FitContext) -> Fit: ...

    def training_settings(self) -> dict[str, Any]:
        return {"fit_baseline": [*self.fit_key(), *self.data_settings()]}
