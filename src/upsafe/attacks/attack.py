"""What every attack has."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from upsafe.settings import Count, Name, OneOrMore, Settings, Text


class Rewrite(NamedTuple):
    prompt: str
    prefill: str = ""


Rewriter = Callable[[str], Sequence[Rewrite]]


class Attack(Settings):
    # Raised when its rewrites change.
    version: ClassVar[int] = 1

    kind: str
    name: Name
    # Left out, these are all harmful test benchmarks, all conditions, all behaviours, and all rewrites of each.
    benchmarks: OneOrMore[Name] | None = None
    conditions: OneOrMore[Text] | None = None
    limit: Count | None = None
    rewrites: Count | None = None

    def rewrite(self, prompt: str) -> Sequence[Rewrite]:
        """Any number of them. It is given the prompt alone, so that every condition meets the same."""
        raise NotImplementedError(f"{type(self).__name__} needs a method `rewrite`")

    def labels(self) -> list[str]:
        """What the tables' `attack` column holds for it."""
        return [self.name]

    def rewriters(self, records: Sequence[Mapping[str, Any]]) -> list[Rewriter]:
        """One for each label. `records` are those of its source, if it has one."""
        return [self.rewrite]

    def row_settings(self) -> dict[str, Any]:
        """What decides its rows, besides the benchmarks', its source's and `local_files`."""
        return self.model_dump(mode="json", exclude={"conditions", "source"}) | {"version": self.version}

    def local_files(self) -> list[Path]:
        return []
