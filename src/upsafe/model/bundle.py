"""A bundle is a folder with what training added, how to route it, and which base model it belongs to."""

import re
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from upsafe.errors import UserError
from upsafe.files import atomic, read_json, write_json
from upsafe.hashing import digest, file_sha256
from upsafe.model.base import BaseIdentity, identify_folder
from upsafe.model.calibration import Calibration
from upsafe.model.hub import hub_folder
from upsafe.model.layer import Upcycling
from upsafe.model.routing import TemperatureRule
from upsafe.model.safestart import THRESHOLDS, Gate, WindowRule
from upsafe.model.shape import SPARSE

FORMAT = 3
DESCRIPTION, WEIGHTS = "bundle.json", "weights.safetensors"
TYPICAL_TAU = {"upsafe": 0.5, "safestart": 0.1}
_ADAPTER = "adapter"
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\S+))?")
_FITTED_ON = "gate.fitted_on"
_RULES = {"upsafe": TemperatureRule, "safestart": WindowRule}
_SINCE_FORMAT_2 = ("rank", "calibration")


def save_weights(path: Path, weights: Mapping[str, Tensor]) -> None:
    with atomic(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode
        save_file({name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}, partial)
        # Safetensors makes its files private, which would lock colleagues out of a shared results folder.
        partial.chmod(mode)


def as_fitted_on(behaviour_ids: Iterable[str]) -> dict[str, Tensor]:
    """The ids of the benign behaviours that a gate was fitted on, kept with it so that no calibration uses them."""
    return {_FITTED_ON: torch.tensor([list(bytes.fromhex(each)) for each in sorted(behaviour_ids)], dtype=torch.uint8)}


def is_parameter(name: str) -> bool:
    """Whether this entry of the weights is a trained one."""
    return name not in (_FITTED_ON, THRESHOLDS)


def fitted_on(weights: Mapping[str, Tensor]) -> set[str]:
    return {bytes(row).hex() for row in weights[_FITTED_ON].tolist()}


@dataclass(frozen=True)
class Bundle:
    folder: Path
    method: str
    base: BaseIdentity
    layers: list[int]
    n_experts: int
    routing: TemperatureRule | WindowRule
    weights_sha256: str
    training: dict[str, Any]
    rank: int | None = None
    calibration: Calibration | None = None

    @classmethod
    def create(cls, folder: Path, weights: Mapping[str, Tensor], **fields: Any) -> Self:
        save_weights(folder / WEIGHTS, weights)
        bundle = cls(folder, weights_sha256=file_sha256(folder / WEIGHTS), **fields)
        description = asdict(bundle) | {"base": bundle.base.described()}
        del description["folder"]
        shutil.rmtree(folder / _ADAPTER, ignore_errors=True)
        if bundle.base.adapter:
            description["base"]["adapter"]["folder"] = _ADAPTER
            (folder / _ADAPTER).mkdir()
            for file in bundle.base.adapter.files():
                shutil.copyfile(file, folder / _ADAPTER / file.name)
        # The oldest format that can hold it, so that a colleague's older release opens it if it can.
        needs_3 = bundle.base.adapter or bundle.base.architecture in SPARSE
        version = 3 if needs_3 else 2 if any(description[key] for key in _SINCE_FORMAT_2) else 1
        description = {key: value for key, value in description.items() if version > 1 or key not in _SINCE_FORMAT_2}
        write_json(folder / DESCRIPTION, {"format_version": version, **description})
        return bundle

    @classmethod
    def find(cls, name: str | Path) -> Self:
        """A folder, or else a hub id with an optional @REVISION."""
        hub_id = _HUB_ID.fullmatch(str(name))
        if not hub_id or Path(name).exists():
            return cls.open(Path(name))
        try:
            folder = hub_folder(hub_id[1], hub_id[2], (DESCRIPTION, WEIGHTS, f"{_ADAPTER}/*"))
        except UserError as error:
            raise UserError(f"{name} is no folder here, and no bundle on the hub: {error}") from error
        return cls.open(folder)

    @classmethod
    def open(cls, folder: Path) -> Self:
        if not (folder / DESCRIPTION).is_file():
            raise UserError(f"{folder} is not a bundle: it has no {DESCRIPTION}")
        try:
            fields = read_json(folder / DESCRIPTION)
            if (version := fields.pop("format_version")) > FORMAT:
                raise UserError(
                    f"{folder} has bundle format {version}, and this upsafe reads up to {FORMAT}; upgrade it"
                )
            if (method := fields["method"]) not in _RULES:
                raise UserError(f"{folder}: unknown method '{method}'")
            if adapter := fields["base"].get("adapter"):
                adapter["folder"] = str((folder / _ADAPTER).absolute())
            nested = {"base": BaseIdentity.of(fields["base"]), "routing": _RULES[method](**fields["routing"])}
            if method == "safestart":
                nested["calibration"] = Calibration(**fields["calibration"])
            bundle = cls(folder, **(fields | nested))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"{folder / DESCRIPTION} is damaged ({error!r})") from error
        if isinstance(bundle.routing, TemperatureRule) and bundle.routing.gate not in ("equation", "released"):
            raise UserError(f"{folder}: unknown gate '{bundle.routing.gate}'")
        return bundle

    @property
    def key(self) -> str:
        """A hash of all that decides the bundle's answers."""
        return digest(self.method, self.base.digest, self.weights_sha256, asdict(self.routing))

    def base_folder(self, copy: Path | None = None) -> Path:
        """Where the base model is. A commit of a hub repository cannot change; a folder is checked."""
        if self.base.revision and copy is None:
            return self.base.folder()
        if not (folder := copy or Path(self.base.source)).is_dir():
            raise UserError(f"the base model of {self.folder} is not in {folder}; name a copy of it as the base")
        if (found := identify_folder(folder).with_adapter(self.base.adapter)).digest != self.base.digest:
            raise UserError(f"the model in {folder} is not the one that {self.folder} was trained on")
        return found.folder()

    def files(self) -> list[Path]:
        adapter = self.base.adapter.files() if self.base.adapter else []
        return [*(path.absolute() for path in (self.folder / DESCRIPTION, self.folder / WEIGHTS)), *adapter]

    def weights(self) -> dict[str, Tensor]:
        path = self.folder / WEIGHTS
        if not path.is_file() or file_sha256(path) != self.weights_sha256:
            raise UserError(f"{path} is missing or damaged: it does not have the hash in {DESCRIPTION}")
        return load_file(path)

    def apply_to(self, model: Any) -> Upcycling:
        weights = self.weights()
        try:
            upcycling = Upcycling(model, self.layers, self.n_experts, self.rank)
            shapes = {name: weight.shape for name, weight in weights.items() if not name.startswith("gate.")}
            if shapes != {name: parameter.shape for name, parameter in upcycling.added().items()}:
                raise ValueError("other layers or experts")
        except (IndexError, TypeError, ValueError) as error:
            raise self._not_described() from error
        upcycling.load(weights)
        return upcycling

    def gate(self, device: torch.device) -> tuple[Gate, Tensor]:
        """SafeStart's gate and thresholds, from weights that `weights` or `apply_to` has checked."""
        weights = load_file(self.folder / WEIGHTS)
        if self.calibration is None or len(weights.get(THRESHOLDS, ())) - 2 != self.calibration.prompts:
            raise self._not_described()
        return Gate.of(min(self.layers), weights, device), weights[THRESHOLDS].to(device)

    def moved_to(self, base: BaseIdentity) -> Self:
        """The same bundle on a further-trained copy of its base. Whether it is one, only the user can know."""
        ours, theirs = (f"a {each.architecture} of {each.n_layers} layers" for each in (self.base, base))
        width, own_width = base.shape().hidden, self.weights()[f"layers.{self.layers[0]}.router"].shape[1]
        if (ours, own_width) != (theirs, width):
            sizes = f"{theirs} and width {width}, and {self.folder} is for {ours} and width {own_width}"
            raise UserError(f"{base.source} is {sizes}; train a dial for it")
        earlier = [*self.training.get("rebased_from", []), self.base.described()]
        return replace(self, base=base, training=self.training | {"rebased_from": earlier})

    def saved(self, folder: Path, fitted: tuple[Tensor, Calibration] | None = None) -> Self:
        """A copy, with new thresholds if there are any."""
        weights = self.weights()
        fields = {name: value for name, value in vars(self).items() if name not in ("folder", "weights_sha256")}
        if fitted:
            weights[THRESHOLDS], fields["calibration"] = fitted
        return self.create(folder, weights, **fields)

    def _not_described(self) -> UserError:
        return UserError(f"{self.folder / DESCRIPTION} does not describe the weights beside it")
