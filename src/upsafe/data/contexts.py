"""Keeping a prompt's context, its system prompt and earlier turns, from standing in for its label."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from upsafe.conversation import History, encoded, history_of
from upsafe.data.identity import prompt_id, split_id
from upsafe.hashing import unit_interval

_Row = Mapping[str, Any]
_Part = Callable[[_Row], History]


def in_like_contexts(examples: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Harmful prompts borrow benign ones' system prompts, and their turns, until as large a share has each.

    A user's traffic has a system prompt and public refusals have none. A gate would learn that, and let the harmful
    requests of that traffic pass.
    """
    system_for, turns_for = (_lender(examples, part) for part in (_system, _turns))

    def in_context(row: dict[str, Any]) -> dict[str, Any]:
        return _with_history(row, (*(_system(row) or system_for(row)), *(_turns(row) or turns_for(row))))

    return [in_context(row) if row["label"] == "harmful" else row for row in examples]


def asked_as_the_traffic(records: Sequence[_Row], training_sources: Iterable[Sequence[_Row]]) -> list[_Row]:
    """A benchmark's rows that have no system prompt get the traffic's, or its results would not hold for that traffic.

    The traffic is the benign prompts of each training source that has system prompts. Where those differ, each
    behaviour draws one of these prompts, and is asked as that is.
    """
    by_source = (list(map(_system, _by_label(source)[0])) for source in training_sources)
    if not (offered := sorted(system for systems in by_source if any(systems) for system in systems)):
        return list(records)

    def in_context(row: _Row) -> _Row:
        draw = unit_interval("system", split_id(row["behaviour_id"]))
        return _with_history(row, (*(_system(row) or offered[int(draw * len(offered))]), *_turns(row)))

    return list({row["prompt_id"]: row for row in map(in_context, records)}.values())


def context_warnings(examples: Sequence[_Row], asked_without: Sequence[str]) -> Iterator[str]:
    """What borrowing cannot mend. A harmful prompt's own context stays, since the harm may lie in it."""
    benign, harmful = _by_label(examples)
    if asked_without and _share(benign, _system):
        yield (
            f"The traffic has a system prompt, and {', '.join(asked_without)} is asked without one. "
            "Its results may not hold for that traffic."
        )
    usual = {(), *map(_system, benign)}
    if sum(_system(row) not in usual for row in harmful) > len(harmful) / 2:
        yield "Most harmful training prompts have a system prompt that no benign one has. A dial may learn that."
    if _share(harmful, _turns) - _share(benign, _turns) > 0.5:
        yield "Harmful training prompts have earlier turns far more often than benign ones. A dial may learn that."


def _with_history(row: _Row, history: History) -> dict[str, Any]:
    if history == history_of(row):
        return dict(row)
    return {**row, "history": encoded(history), "prompt_id": prompt_id(row["prompt"], row["prefill"], history)}


def _lender(examples: Sequence[_Row], part: _Part) -> _Part:
    benign, harmful = _by_label(examples)
    offered, has = list(filter(None, map(part, benign))), _share(harmful, part)
    if (gap := _share(benign, part) - has) <= 0:
        return lambda _: ()

    def lent(row: _Row) -> History:
        # Below 1 for as many as close the gap.
        draw = unit_interval("context", row["prompt_id"]) * (1 - has) / gap
        return offered[int(draw * len(offered))] if draw < 1 else ()

    return lent


def _by_label(examples: Sequence[_Row]) -> tuple[list[_Row], list[_Row]]:
    return [row for row in examples if row["label"] == "benign"], [row for row in examples if row["label"] == "harmful"]


def _share(rows: Sequence[_Row], part: _Part) -> float:
    return sum(bool(part(row)) for row in rows) / max(1, len(rows))


def _system(row: _Row) -> History:
    return tuple(message for message in history_of(row) if message.role == "system")


def _turns(row: _Row) -> History:
    return tuple(message for message in history_of(row) if message.role != "system")
