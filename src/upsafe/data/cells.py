"""What every file format is read into, and the limits on that."""

import re
from dataclasses import dataclass
from typing import Any

from upsafe.errors import UserError

MAX_BYTES = 2**30
MAX_DEPTH = 100


@dataclass(frozen=True)
class RawRow:
    place: str
    cells: dict[str, Any]


def column_key(name: object) -> str:
    """Column names match whatever their case and spacing."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


@dataclass(frozen=True)
class Unreadable:
    """A cell whose text is lost. It is an error only in a column that is read."""

    reason: str


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise UserError(f"holds more than {MAX_BYTES >> 20} MiB; split it or take a sample")


def check_depth(place: str, record: dict[str, Any]) -> None:
    level: list[Any] = [record]
    for _ in range(MAX_DEPTH):
        inner = (value for each in level for value in (each.values() if isinstance(each, dict) else each))
        if not (level := [value for value in inner if isinstance(value, dict | list)]):
            return
    raise UserError(f"{place} is nested too deeply: records may have up to {MAX_DEPTH} levels")
