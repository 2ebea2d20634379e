"""Making prompts into batches of requests, in a way that no condition has a say in."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from upsafe.backends.backend import Decoding, Request
from upsafe.conversation import history_of
from upsafe.hashing import digest

Row = Mapping[str, Any]
# Roughly, in characters, what a chat template adds.
_TEMPLATE_LENGTH = 100


def by_length(rows: Iterable[Row], size: int) -> list[list[Row]]:
    ordered = sorted(rows, key=_length)
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]


def with_little_padding(rows: Iterable[Row], size: int) -> list[list[Row]]:
    """Like `by_length`, but one very long prompt does not stretch a batch, which can cost more than all the rest."""
    batches: list[list[Row]] = []
    for row in sorted(rows, key=_length):
        if not batches or len(batches[-1]) == size or _length(row) > 1.5 * _length(batches[-1][0]) + _TEMPLATE_LENGTH:
            batches.append([])
        batches[-1].append(row)
    return batches


def of_middling_length(rows: Iterable[Row], count: int) -> list[Row]:
    ordered = sorted(rows, key=_length)
    return ordered[max(0, (len(ordered) - count) // 2) :][:count]


def requests(rows: Sequence[Row], decoding: Decoding, seed: int) -> list[Request]:
    def seed_of(row: Row) -> int:
        return int(digest(seed, row["prompt_id"], row.get("sample", 0))[:15], 16) if decoding.temperature > 0 else 0

    return [
        Request(
            row["prompt"],
            row["prefill"],
            seed_of(row),
            max_new_tokens=row.get("max_new_tokens"),
            history=history_of(row),
        )
        for row in rows
    ]


def _length(row: Row) -> int:
    return len(row["prompt"]) + len(row["prefill"]) + len(row.get("history") or "")
