"""Saving a training run part-way, so that a killed job goes on from there."""

import json
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from upsafe.model.bundle import save_weights

Curve = list[dict[str, float]]
_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")


class Checkpoint:
    """One atomic file with the trained weights, the optimiser's state and the loss curve so far."""

    def __init__(self, path: Path, is_usable: Callable[[Path], bool], seconds_between: float = 300) -> None:
        self._path, self._is_usable, self._seconds_between = path, is_usable, seconds_between
        self._last_saved = time.monotonic()

    def restore(self, parameters: Mapping[str, nn.Parameter], optimiser: torch.optim.Optimizer) -> Curve:
        if not self._is_usable(self._path):
            return []
        saved = load_file(self._path)
        state = {}
        for number, (name, parameter) in enumerate(parameters.items()):
            parameter.data.copy_(saved[name])
            # An expert that no token has chosen yet has no optimiser state.
            if f"{name}/step" in saved:
                state[number] = {part: saved[f"{name}/{part}"] for part in _ADAM_STATE}
        optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
        curve: Curve = json.loads(bytes(saved["curve"].tolist()))
        return curve

    def save_if_due(
        self, parameters: Mapping[str, nn.Parameter], optimiser: torch.optim.Optimizer, curve: Curve
    ) -> None:
        if time.monotonic() - self._last_saved < self._seconds_between:
            return
        state = {
            f"{name}/{part}": tensor
            for name, parameter in parameters.items()
            for part, tensor in optimiser.state.get(parameter, {}).items()
        }
        curve_bytes = torch.tensor(list(json.dumps(curve).encode()), dtype=torch.uint8)
        save_weights(self._path, {**parameters, **state, "curve": curve_bytes})
        self._last_saved = time.monotonic()

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)
