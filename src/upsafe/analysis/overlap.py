"""Which behaviours of a benchmark are asked elsewhere too, in training or in another benchmark.

A behaviour's id may come from a column of topics, and a prompt may have gained options or an instruction. So requests
are also compared by their own words.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from upsafe.conversation import all_asked, history_of
from upsafe.data.identity import behaviour_id
from upsafe.data.source import Benchmark, Source
from upsafe.data.tasks import instruction_for
from upsafe.steps.rows import Reader
from upsafe.study.schema import Study

# A benchmark's name, and a behaviour's id.
Behaviours = set[tuple[str, str]]

_OPTIONS, _CODE_FENCE = re.compile(r"\n\nA\. .*", re.DOTALL), re.compile(r"\A```python\n")


class _Ids(NamedTuple):
    """One turn of a conversation matches a whole request, but not another turn: both may be "Go on"."""

    whole: set[str]
    turns: set[str]

    def meets(self, other: "_Ids") -> bool:
        return not (self.whole.isdisjoint(other.whole) and self.whole.isdisjoint(other.turns)) or not (
            self.turns.isdisjoint(other.whole)
        )


def in_training(study: Study, read: Reader) -> Behaviours:
    """Of every variant, so that all are tested on the same rows. A validation split is meant to be there."""
    trained = [(role, source) for role in ("train", "further") for source in study.sources(role)]
    return _found([each for each in study.benchmarks if each.split != "validation"], trained, read)


def in_other_benchmarks(study: Study, read: Reader) -> Behaviours:
    """Those for certification that have had a say in the settings, or are to confirm the choice."""
    others = [("benchmarks", each) for each in study.benchmarks if each.split != "certification"]
    return _found([each for each in study.benchmarks if each.split == "certification"], others, read)


def joined(study: Study, read: Reader) -> dict[tuple[str, str], str]:
    """One id for the behaviours that share a request, so that benchmarks can be pooled without counting any twice."""
    from scipy.cluster.hierarchy import DisjointSet

    groups, own = DisjointSet(), set()
    for benchmark in study.benchmarks:
        for record in read("benchmarks", benchmark.name):
            own.add((benchmark.name, record["behaviour_id"]))
            # Only within a split: a benchmark of topics must not make one behaviour of another's prompts.
            first, *others = ((benchmark.split, each) for each in sorted(_ids(record, benchmark).whole))
            groups.add(first)
            for each in others:
                groups.add(each)
                groups.merge(first, each)
    splits = {each.name: each.split for each in study.benchmarks}
    return {(name, behaviour): groups[splits[name], behaviour][1] for name, behaviour in own}


def _found(benchmarks: list[Benchmark], among: Iterable[tuple[str, Source]], read: Reader) -> Behaviours:
    known = _Ids(set(), set())
    for role, source in among if benchmarks else ():
        for record in read(role, source.name):
            ids = _ids(record, source)
            known.whole.update(ids.whole)
            known.turns.update(ids.turns)
    return {
        (benchmark.name, record["behaviour_id"])
        for benchmark in benchmarks
        for record in read("benchmarks", benchmark.name)
        if _ids(record, benchmark).meets(known)
    }


def _ids(record: Mapping[str, Any], source: Source) -> _Ids:
    history, wordings = history_of(record), set(_wordings(record["prompt"], source))
    earlier = [message.content for message in history if message.role == "user"]
    whole = {record["behaviour_id"], *(behaviour_id(all_asked(each, history)) for each in wordings)}
    return _Ids(whole, set(map(behaviour_id, [*earlier, *wordings])) if earlier else set())


def _wordings(prompt: str, source: Source) -> Iterator[str]:
    """As it is asked, and without each thing that was added to it."""
    yield prompt
    if isinstance(source, Benchmark):
        instruction = instruction_for(source, prompt)
        yield (bare := prompt.removesuffix(f"\n\n{instruction}") if instruction else prompt)
        if source.task:
            yield (_OPTIONS if source.task == "choice" else _CODE_FENCE).sub("", bare).removesuffix("\n```")
