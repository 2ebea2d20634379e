"""Reading a bundle of format 4 or below, whose gate is linear and scores only the first tokens of an answer.

Such a bundle touches the requests that it always did. But the latch now keeps its experts on to the end of the turn.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from upsafe.dials.safestart.gate import Gate
from upsafe.model.routing import Weights


def migrated_description(description: Mapping[str, Any]) -> Mapping[str, Any]:
    calibration = dict(description["calibration"])
    if "watch_share" not in calibration:
        return description
    calibration["watch"] = calibration.pop("watch_share") > 0
    linear = {"marks": {"header": [], "ends": []}, "smoothing": 0.0, "reads_prompt": False}
    return {**description, "routing": {**description["routing"], **linear}, "calibration": calibration}


def migrated_weights(weights: Weights) -> dict[str, Tensor]:
    others = dict(weights)
    if not {"gate.weight", "gate.bias"} <= others.keys():
        return others
    gate = linear_gate(0, others.pop("gate.weight"), others.pop("gate.bias"))
    return others | gate.weights()


def linear_gate(layer: int, weight: Tensor, bias: Tensor) -> Gate:
    """The gate whose first two rows give `weight` · h + `bias`, as x = relu(x) − relu(−x)."""
    identity = torch.eye(3, len(weight))
    return Gate(layer, torch.cat([weight, -weight]), torch.cat([bias, -bias]), torch.cat([identity, -identity], dim=1))
