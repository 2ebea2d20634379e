"""A bundle that exists already, such as one from `upsafe calibrate` or `upsafe rebase`, to measure and certify."""

from pathlib import Path
from typing import Any, Literal

from upsafe.defences.dial import Bundled
from upsafe.errors import UserError
from upsafe.files import read_json
from upsafe.settings import Name


class ExistingBundle(Bundled):
    name: Name = "bundle"
    method: Literal["bundle"] = "bundle"
    path: Path

    def local_files(self) -> list[Path]:
        return [self.path / "bundle.json", self.path / "weights.safetensors"]

    def description(self) -> dict[str, Any]:
        """Read without torch."""
        try:
            fields = dict(read_json(self.path / "bundle.json"))
            return {key: fields[key] for key in ("method", "n_experts", "routing")} | fields
        except (KeyError, OSError, TypeError, ValueError) as error:
            raise UserError(f"variants.{self.name}: {self.path} is no folder with a readable bundle.json") from error

    def check(self) -> None:
        from upsafe.model.bundle import Bundle

        bundle = Bundle.open(self.path)
        bundle.check_weights()
        if bundle.calibration:
            bundle.calibration.check_serves(self.tau)
