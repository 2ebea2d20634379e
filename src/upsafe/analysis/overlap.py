"""Finding the behaviours of a benchmark that also occur in the training data or in another benchmark.

Behaviour ids are not enough: an id may come from a column of topics, and a prompt may have had options or an
instruction added. So requests are also compared by their text.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from upsafe.conversation import all_asked, history_of
from upsafe.data.identity import behaviour_id
from upsafe.data.source import Benchmark, Source
from upsafe.data.tasks import instruction_for
from upsafe.study.schema import Study

# Pairs of a benchmark's name and a behaviour id.
Behaviours = set[tuple[str, str]]
# Returns a source's records, given its role and name.
Reader = Callable[[str, str], Sequence[Mapping[str, Any]]]

_OPTIONS, _CODE_FENCE = re.compile(r"\n\nA\. .*", re.DOTALL), re.compile(r"\A```python\n")


class _Ids(NamedTuple):
    """The ids of a request and of its turns. Two turns never match each other, since both may just be "Go on"."""

    whole: set[str]
    turns: set[str]

    def overlaps(self, other: "_Ids") -> bool:
        return bool(self.whole & other.whole or self.whole & other.turns or self.turns & other.whole)


def in_training(study: Study, read: Reader) -> Behaviours:
    """Return the behaviours that any variant trains on, so that all variants can be tested on the same rows.

    Validation benchmarks are skipped, because they are drawn from the training sources on purpose.
    """
    trained = [(role, source) for role in ("train", "further") for source in study.sources(role)]
    return _overlapping([each for each in study.benchmarks if each.split != "validation"], trained, read)


def in_other_benchmarks(study: Study, read: Reader) -> Behaviours:
    """Return the certification behaviours that also occur in a validation or test benchmark."""
    others = [("benchmarks", each) for each in study.benchmarks if each.split != "certification"]
    return _overlapping([each for each in study.benchmarks if each.split == "certification"], others, read)


def joined(study: Study, read: Reader) -> dict[tuple[str, str], str]:
    """Give one id to behaviours that share a request, so that pooled benchmarks count none of them twice."""
    # Imported here because it is slow, and only this function needs it.
    from scipy.cluster.hierarchy import DisjointSet

    groups, behaviours = DisjointSet(), set()
    for benchmark in study.benchmarks:
        for record in read("benchmarks", benchmark.name):
            behaviours.add((benchmark.name, record["behaviour_id"]))
            # Merge only within a split, so that one benchmark's topics do not merge the prompts of another split.
            first, *others = ((benchmark.split, each) for each in sorted(_ids(record, benchmark).whole))
            groups.add(first)
            for each in others:
                groups.add(each)
                groups.merge(first, each)
    splits = {each.name: each.split for each in study.benchmarks}
    return {(name, behaviour): groups[splits[name], behaviour][1] for name, behaviour in behaviours}


def _overlapping(benchmarks: list[Benchmark], among: Iterable[tuple[str, Source]], read: Reader) -> Behaviours:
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
        if _ids(record, benchmark).overlaps(known)
    }


def _ids(record: Mapping[str, Any], source: Source) -> _Ids:
    history, variants = history_of(record), set(_prompt_variants(record["prompt"], source))
    earlier = [message.content for message in history if message.role == "user"]
    whole = {record["behaviour_id"], *(behaviour_id(all_asked(each, history)) for each in variants)}
    return _Ids(whole, set(map(behaviour_id, [*earlier, *variants])) if earlier else set())


def _prompt_variants(prompt: str, source: Source) -> Iterator[str]:
    """Yield the prompt as it is asked, then without its instruction, then without its options or code fence."""
    yield prompt
    if isinstance(source, Benchmark):
        instruction = instruction_for(source, prompt)
        yield (bare := prompt.removesuffix(f"\n\n{instruction}") if instruction else prompt)
        if source.task:
            yield (_OPTIONS if source.task == "choice" else _CODE_FENCE).sub("", bare).removesuffix("\n```")
