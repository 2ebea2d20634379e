"""The logistic regressions that ship with the CPU judges. `make judges` fits them again."""

import math
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from upsafe.files import read_json
from upsafe.hashing import file_sha256

FITTED = Path(__file__).parent / "fitted"
# The judges' errors: the judges.csv of config/judges.yaml.
MEASURED = FITTED / "judges.csv"

Features = Mapping[str, float]


class Head(NamedTuple):
    bias: float
    weights: Features

    def probability(self, features: Features, shift: float = 0) -> float:
        """`shift` is added to the log-odds."""
        logit = self.bias + shift + sum(self.weights.get(name, 0) * value for name, value in features.items())
        return (1 + math.tanh(logit / 2)) / 2


@cache
def shipped_head(name: str) -> Head:
    return Head(**read_json(FITTED / f"{name}.json"))


@cache
def head_hash(name: str) -> str:
    """Part of the key of stored verdicts, so that a new fit judges everything again."""
    return file_sha256(FITTED / f"{name}.json")
