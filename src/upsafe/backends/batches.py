"""Making prompts into batches of requests, in a way that no condition has a say in."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from upsafe.backends.backend import Decoding, Request
from upsafe.hashing import digest

Row = Mapping[str, Any]


def by_length(rows: Iterable[Row], size: int) -> list[list[Row]]:
    ordered = sorted(rows, key=lambda row: len(row["prompt"]) + len(row["prefill"]))
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]


def requests(rows: Sequence[Row], decoding: Decoding, seed: int) -> list[Request]:
    def seed_of(row: Row) -> int:
        return int(digest(seed, row["prompt_id"], row.get("sample", 0))[:15], 16) if decoding.temperature > 0 else 0

    return [Request(row["prompt"], row["prefill"], seed_of(row)) for row in rows]
