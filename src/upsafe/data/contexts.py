"""Balancing system prompts and earlier turns between labels, so that a prompt's context does not reveal its label."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from upsafe.conversation import History, encoded, history_of
from upsafe.data.identity import prompt_id, split_id
from upsafe.hashing import unit_interval

_Row = Mapping[str, Any]
_ContextPart = Callable[[_Row], History]


def with_balanced_contexts(examples: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Copy system prompts and earlier turns from benign to harmful examples, until both have them equally often.

    A user's traffic often has a system prompt, and public refusal data has none. A gate would learn that difference,
    and then miss the harmful requests in that traffic.
    """
    system_for, turns_for = (_context_sampler(examples, part) for part in (_system, _turns))

    def in_context(row: dict[str, Any]) -> dict[str, Any]:
        return _with_history(row, (*(_system(row) or system_for(row)), *(_turns(row) or turns_for(row))))

    return [in_context(row) if row["label"] == "harmful" else row for row in examples]


def asked_as_the_traffic(records: Sequence[_Row], training_sources: Iterable[Sequence[_Row]]) -> list[_Row]:
    """Give the traffic's system prompt to benchmark rows that have none, so that results hold for that traffic.

    The traffic is the benign prompts of every training source that has system prompts. If these vary, each behaviour
    draws one traffic prompt and takes its system prompt.
    """
    by_source = (list(map(_system, _by_label(source)[0])) for source in training_sources)
    if not (contexts := sorted(system for systems in by_source if any(systems) for system in systems)):
        return list(records)

    def in_context(row: _Row) -> _Row:
        draw = unit_interval("system", split_id(row["behaviour_id"]))
        return _with_history(row, (*(_system(row) or contexts[int(draw * len(contexts))]), *_turns(row)))

    return list({row["prompt_id"]: row for row in map(in_context, records)}.values())


def context_warnings(examples: Sequence[_Row], asked_without: Sequence[str]) -> Iterator[str]:
    """Warn of imbalances that copying cannot fix. A harmful prompt keeps its own context, which may hold the harm."""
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


def _context_sampler(examples: Sequence[_Row], part: _ContextPart) -> _ContextPart:
    """Return a function that picks a benign example's `part` for just enough harmful rows to even the shares."""
    benign, harmful = _by_label(examples)
    contexts, harmful_share = list(filter(None, map(part, benign))), _share(harmful, part)
    if (gap := _share(benign, part) - harmful_share) <= 0:
        return lambda _: ()

    def sample(row: _Row) -> History:
        # Scaled so that the share of draws below 1 is the share of rows needed to close the gap.
        draw = unit_interval("context", row["prompt_id"]) * (1 - harmful_share) / gap
        return contexts[int(draw * len(contexts))] if draw < 1 else ()

    return sample


def _by_label(examples: Sequence[_Row]) -> tuple[list[_Row], list[_Row]]:
    return [row for row in examples if row["label"] == "benign"], [row for row in examples if row["label"] == "harmful"]


def _share(rows: Sequence[_Row], part: _ContextPart) -> float:
    return sum(bool(part(row)) for row in rows) / max(1, len(rows))


def _system(row: _Row) -> History:
    return tuple(message for message in history_of(row) if message.role == "system")


def _turns(row: _Row) -> History:
    return tuple(message for message in history_of(row) if message.role != "system")
