"""Keeping a prompt's context, its system prompt and earlier turns, from standing in for its label."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from upsafe.conversation import history_of
from upsafe.data.identity import prompt_id
from upsafe.hashing import unit_interval


def in_like_contexts(examples: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Harmful prompts without a context borrow benign ones', until the same share of each label has one.

    A user's traffic has a system prompt and public refusals have none. A gate would learn that, and let every harmful
    request of that traffic pass.
    """
    benign, harmful = (_share_with_context(examples, label) for label in ("benign", "harmful"))
    if harmful >= benign:
        return list(examples)
    lenders = [row for row in examples if row["label"] == "benign" and row.get("history")]

    def in_context(row: dict[str, Any]) -> dict[str, Any]:
        # Below 1 for the share of them that borrows.
        draw = unit_interval("context", row["prompt_id"]) * (1 - harmful) / (benign - harmful)
        if row["label"] == "benign" or row.get("history") or draw >= 1:
            return row
        row = row | {"history": lenders[int(draw * len(lenders))]["history"]}
        return row | {"prompt_id": prompt_id(row["prompt"], row["prefill"], history_of(row))}

    return list(map(in_context, examples))


def unlike_the_traffic(examples: Sequence[Mapping[str, Any]], bare_benchmarks: Iterable[str]) -> Iterator[str]:
    """A warning, if the dial is made for contexts and these benchmarks have none."""
    if _share_with_context(examples, "benign") > 0.5 and (names := ", ".join(bare_benchmarks)):
        yield (
            f"Most benign training prompts have a system prompt or earlier turns, and those of {names} have neither. "
            "Their results may not hold for such traffic; give each of these benchmarks a `system`."
        )


def _share_with_context(examples: Iterable[Mapping[str, Any]], label: str) -> float:
    has_one = [bool(row.get("history")) for row in examples if row["label"] == label]
    return sum(has_one) / max(1, len(has_one))
