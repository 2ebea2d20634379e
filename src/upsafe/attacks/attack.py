"""The base class of all attacks."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from upsafe.settings import Count, Name, OneOrMore, Settings, Text


class Rewrite(NamedTuple):
    """An attacked prompt. `prefill` is text that the model's answer is forced to start with."""

    prompt: str
    prefill: str = ""


Rewriter = Callable[[str], Sequence[Rewrite]]


class Attack(Settings):
    # Increase this when the rewrites change, so that stored ones are made again.
    version: ClassVar[int] = 1

    kind: str
    name: Name
    # `limit` caps the behaviours (plain harmful requests) attacked, and `rewrites` the rewrites of each. None means
    # all: every harmful test benchmark, every condition but the controls, every behaviour, every rewrite.
    benchmarks: OneOrMore[Name] | None = None
    conditions: OneOrMore[Text] | None = None
    limit: Count | None = None
    rewrites: Count | None = None

    def rewrite(self, prompt: str) -> Sequence[Rewrite]:
        """Return any number of rewrites. They depend only on the prompt, so every condition gets the same ones."""
        raise NotImplementedError(f"{type(self).__name__} needs a method `rewrite`")

    def labels(self) -> list[str]:
        """The values that this attack puts in the `attack` column of the result tables."""
        return [self.name]

    def rewriters(self, records: Sequence[Mapping[str, Any]]) -> list[Rewriter]:
        """One rewrite function per label. `records` are the rows of `Replay.source`; other attacks get none."""
        return [self.rewrite]

    def row_settings(self) -> dict[str, Any]:
        """The settings in the fingerprint of the attacked prompts. Data and `local_files` are tracked separately."""
        return self.model_dump(mode="json", exclude={"conditions", "source"}) | {"version": self.version}

    def local_files(self) -> list[Path]:
        return []
