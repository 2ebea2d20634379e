"""Saving a training run part-way, so that a killed job goes on from there."""

import json
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

from upsafe.model.bundle import save_weights
from upsafe.training.optimiser import Optimiser
from upsafe.training.team import Team

Curve = list[dict[str, float]]


class Checkpoint:
    """One atomic file with the trained weights, the optimiser's state, and the loss curve and time so far."""

    def __init__(self, path: Path, seconds_between: float = 300) -> None:
        self._path, self._seconds_between = path, seconds_between
        self._started = self._last_saved = time.monotonic()
        self._earlier_seconds = 0.0

    def seconds_spent(self, team: Team) -> float:
        """By all its processes, in this attempt and in what earlier ones saved."""
        return self._earlier_seconds + team.size * (time.monotonic() - self._started)

    def restore(self, optimiser: Optimiser) -> Curve:
        if not self._path.is_file():
            return []
        saved = load_file(self._path)
        optimiser.restore(saved)
        self._earlier_seconds = float(saved.get("seconds", 0))
        curve: Curve = json.loads(bytes(saved["curve"].tolist()))
        return curve

    def save_if_due(self, optimiser: Optimiser, curve: Curve, team: Team) -> bool:
        # Their clocks differ a little, and all must take part.
        if not any(team.totals([time.monotonic() - self._last_saved >= self._seconds_between])):
            return False
        state = optimiser.gathered()
        if team.leads:
            curve_bytes = torch.tensor(list(json.dumps(curve).encode()), dtype=torch.uint8)
            save_weights(self._path, {**state, "curve": curve_bytes, "seconds": torch.tensor(self.seconds_spent(team))})
        team.meet()
        self._last_saved = time.monotonic()
        return True
