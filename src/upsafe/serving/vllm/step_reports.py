"""What a worker tells the scheduler about each request's new token.

vLLM's count of NaN logits is the only number for each request that gets there without a GPU sync. So that int32 holds
the score's float32, with two flags in place of its lowest bits.
"""

import struct
from typing import NamedTuple

import torch
from torch import Tensor

_ENGAGED, _HAS_NANS = 1, 2
_FLAGS = _ENGAGED | _HAS_NANS


class StepReport(NamedTuple):
    # It is the request's score only for its first token.
    score: float
    has_nans: bool
    is_engaged: bool


def packed(scores: Tensor | None, nan_counts: Tensor | None, engaged: Tensor) -> Tensor:
    flags = engaged.int() if nan_counts is None else engaged.int() | _HAS_NANS * (nan_counts > 0).int()
    return flags if scores is None else scores.view(torch.int32) & ~_FLAGS | flags


def unpacked(value: int) -> StepReport:
    (score,) = struct.unpack("f", struct.pack("i", value & ~_FLAGS))
    return StepReport(score, bool(value & _HAS_NANS), bool(value & _ENGAGED))
