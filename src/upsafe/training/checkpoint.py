"""Saving a training run part-way, so that a killed job goes on from there."""

import json
import time
import zlib
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from upsafe.model.bundle import save_weights
from upsafe.progress import say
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
        if (saved := self._read()) is None:
            say(f"{self._path} is damaged, so training starts over")
            return []
        optimiser.restore(saved)
        self._earlier_seconds = float(saved["seconds"])
        curve: Curve = json.loads(bytes(saved["curve"].tolist()))
        return curve

    def save_if_due(self, optimiser: Optimiser, curve: Curve, team: Team) -> bool:
        # Their clocks differ a little, and all must take part.
        if not any(team.totals([time.monotonic() - self._last_saved >= self._seconds_between])):
            return False
        state = optimiser.gathered()
        if team.leads:
            curve_bytes = torch.tensor(list(json.dumps(curve).encode()), dtype=torch.uint8)
            whole = {**state, "curve": curve_bytes, "seconds": torch.tensor(self.seconds_spent(team))}
            save_weights(self._path, whole | {"checksum": _checksum(whole)})
        team.meet()
        self._last_saved = time.monotonic()
        return True

    def _read(self) -> dict[str, Tensor] | None:
        try:
            saved = load_file(self._path)
        except SafetensorError:
            return None
        # The first release wrote none.
        checksum = saved.pop("checksum", None)
        return saved if checksum is None or checksum.equal(_checksum(saved)) else None


def _checksum(tensors: Mapping[str, Tensor]) -> Tensor:
    total = 0
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data, total)
    return torch.tensor(total)
