"""The result of a paired test. It has its own module so that `upsafe.api` can import it without scipy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Comparison:
    n: int
    difference: float
    ci_low: float
    ci_high: float
    p_exact: float
    gained: int
    lost: int
