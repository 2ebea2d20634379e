"""What a running step is given. `upsafe.run.execute` makes it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from upsafe.files import read_json
from upsafe.model.base import BaseIdentity
from upsafe.model.chat_format import ChatFormat
from upsafe.store import Store
from upsafe.study.keys import variant_that_trains
from upsafe.study.local_files import FileWatch
from upsafe.study.paths import Paths, Trained
from upsafe.study.schema import Study
from upsafe.study.snapshot import Snapshot

if TYPE_CHECKING:
    from upsafe.model.runtime import Runtime


@dataclass(frozen=True)
class JobContext:
    rule: str
    # The rule and wildcards, to start its messages with.
    label: str
    snapshot: Snapshot
    paths: Paths
    store: Store
    # For training: the number of processes, one for each GPU, and the time between checkpoints.
    processes: int = 1
    checkpoint_seconds: float = 300
    # The rule's `Step.version`.
    version: int = 1
    watch: FileWatch = field(default_factory=lambda: FileWatch({}))

    @property
    def study(self) -> Study:
        return self.snapshot.study

    def store_folder(self, *depends_on: object) -> Path:
        """The store's folder for the work of this rule that depends on these values."""
        return self.store.entry(self.rule, self.version, *depends_on)

    def base(self, model: str) -> BaseIdentity:
        return BaseIdentity.of(read_json(self.paths.identity(model)))

    def chat_format(self, model: str) -> ChatFormat:
        return ChatFormat.of(read_json(self.paths.chat_format(model)))

    def trained(self, rule: str, model: str, variant: str) -> Trained:
        return self.paths.trained(rule, model, variant_that_trains(self.study, rule, variant))

    def runtime(self) -> "Runtime":
        from upsafe.model.runtime import Runtime

        return Runtime.choose(self.study.compute.device, self.study.compute.dtype)
