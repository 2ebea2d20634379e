"""What a dial is given to train or calibrate with. It needs no knowledge of the study, its paths or the store."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from upsafe.backends.backend import Decoding, Request
    from upsafe.data.records import Reading
    from upsafe.defences.trainable import Records
    from upsafe.model.base import BaseIdentity
    from upsafe.model.chat import Chat
    from upsafe.model.routing import Weights
    from upsafe.model.runtime import Runtime
    from upsafe.tables import Table
    from upsafe.training.examples import Example
    from upsafe.training.loop import Objective
    from upsafe.training.passes import Passes

    Summary = Mapping[str, Any]


class TrainingData(NamedTuple):
    """A stage's examples, which are only made if the store lacks the stage's weights."""

    # All that the examples are made from. It is part of the weights' key in the store.
    material: object
    # Returns the examples, and how many records were left out for each reason.
    examples: Callable[[Chat], tuple[Sequence[Any], dict[str, int]]]


class Fitted(NamedTuple):
    """What the `compute` of `DialJob.store_fitted` returns."""

    weights: Weights
    summary: Summary
    # With None, the time that `compute` took. Give it if some of the work came from a `Cache`.
    seconds: float | None = None


class Cache(NamedTuple):
    """A folder in the store for work on the way to a job's result. Once the job is done, `upsafe clean` removes it."""

    folder: Path
    # Whether a file in it may be used. A forced job may use none of the older ones.
    holds: Callable[[Path], bool]


class Traffic(NamedTuple):
    """The user's own benign prompts and options, as given to `upsafe calibrate` or `upsafe rebase`."""

    file: Path
    # None if the file is a server's log, which has the scores already.
    reading: Reading | None
    # The values of τ that the new bundle must serve.
    taus: list[float]
    # `temperature`, `top_p` and `max_new_tokens`. One that is None stays as the bundle was calibrated.
    sampling: dict[str, float | None]
    batch_size: int


class DialJob(Protocol):
    """One job of one dial on one model."""

    @property
    def label(self) -> str:
        """The job's name, to start its messages with."""

    @property
    def base(self) -> BaseIdentity: ...

    @property
    def runtime(self) -> Runtime: ...

    @property
    def decoding(self) -> Decoding:
        """How the study generates its answers."""

    def layers(self) -> list[int]:
        """The layers to upcycle: pinned in the config, or chosen by the scan."""

    def records(self, split: str) -> Records:
        """The dial's `train` or `calibration` records, with those of its `extra_train`."""

    def validation_records(self, label: str) -> Records: ...

    def validation_examples(self, purpose: str) -> Sequence[Example]:
        """Raise a UserError, which names the `purpose`, if there are none."""

    def training_data(self, records: Records) -> TrainingData:
        """The records as examples, cut as the dial's `targets` say. The base model writes missing responses."""

    def mark_user_written_refusals(self, records: Records) -> Records:
        """A marked refusal is never shortened."""

    def train(self, objective: Callable[[Passes], Objective], data: TrainingData, settings: object) -> None:
        """Run this rule's `Stage` by gradient descent, unless the store has its weights, and write the outputs.

        `settings` is all that decides the weights, besides the model, the layers and the data. A stage that trains
        only routers starts from the weights of `train_experts`.
        """

    def cache(self, *depends_on: object, rule: str | None = None) -> Cache:
        """It is shared by the jobs of this rule, or of `rule`, that have the same model, runtime and `depends_on`."""

    def store_fitted(
        self,
        layer: int,
        records: Records,
        settings: Sequence[object],
        compute: Callable[[], Fitted | tuple[Weights, Summary]],
    ) -> None:
        """Like `train`, for weights that `compute` returns. The other arguments are only the store key."""

    def in_batches(
        self,
        records: Records,
        decoding: Decoding,
        settings: Sequence[object],
        table: Table,
        compute: Callable[[list[Request]], Iterable[Mapping[str, Any]]],
    ) -> Records:
        """A row of `table` for each record's request. Each batch's rows are stored, so that a killed job resumes."""

    def save_calibration(self, weights: Weights, summary: Summary, resplits: Iterable[Mapping[str, Any]]) -> None:
        """Write the outputs of `calibrate`."""

    def summary(self, rule: str) -> dict[str, Any]:
        """What an earlier rule recorded about its weights."""

    def weights(self, rule: str) -> Path:
        """An earlier rule's weights file, checked against its hash."""
