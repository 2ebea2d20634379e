"""A bundle is a folder with what training added, how to route it, and which base model it belongs to."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from safetensors.torch import load_file, save_file
from torch import Tensor

from upsafe.errors import UserError
from upsafe.files import atomic, read_json, write_json
from upsafe.hashing import digest, file_sha256
from upsafe.model.base import BaseIdentity, identify_folder
from upsafe.model.layer import Upcycling
from upsafe.model.routing import TemperatureRule

FORMAT = 1
DESCRIPTION, WEIGHTS = "bundle.json", "weights.safetensors"


def save_weights(path: Path, weights: Mapping[str, Tensor]) -> None:
    with atomic(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode
        save_file({name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}, partial)
        # Safetensors makes its files private, which would lock colleagues out of a shared results folder.
        partial.chmod(mode)


@dataclass(frozen=True)
class Bundle:
    folder: Path
    method: str
    base: BaseIdentity
    layers: list[int]
    n_experts: int
    routing: TemperatureRule
    weights_sha256: str
    training: dict[str, Any]

    @classmethod
    def create(cls, folder: Path, weights: Mapping[str, Tensor], **fields: Any) -> Self:
        save_weights(folder / WEIGHTS, weights)
        bundle = cls(folder, weights_sha256=file_sha256(folder / WEIGHTS), **fields)
        description = asdict(bundle)
        del description["folder"]
        write_json(folder / DESCRIPTION, {"format_version": FORMAT, **description})
        return bundle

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
            nested = {"base": BaseIdentity(**fields["base"]), "routing": TemperatureRule(**fields["routing"])}
            bundle = cls(folder, **(fields | nested))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"{folder / DESCRIPTION} is damaged ({error!r})") from error
        if bundle.method != "upsafe" or bundle.routing.gate not in ("equation", "released"):
            raise UserError(f"{folder}: unknown method '{bundle.method}' or gate '{bundle.routing.gate}'")
        return bundle

    @property
    def key(self) -> str:
        """A hash of all that decides the bundle's answers."""
        return digest(self.method, self.base.digest, self.weights_sha256, asdict(self.routing))

    def base_folder(self, copy: Path | None = None) -> Path:
        """Where the base model is. A commit of a hub repository cannot change; a folder is checked."""
        if self.base.revision and copy is None:
            return self.base.folder()
        folder = copy or self.base.folder()
        if identify_folder(folder).digest != self.base.digest:
            raise UserError(f"the model in {folder} is not the one that {self.folder} was trained on")
        return folder

    def apply_to(self, model: Any) -> Upcycling:
        path = self.folder / WEIGHTS
        if not path.is_file() or file_sha256(path) != self.weights_sha256:
            raise UserError(f"{path} is missing or damaged: it does not have the hash in {DESCRIPTION}")
        try:
            upcycling = Upcycling(model, self.layers, self.n_experts)
            weights = load_file(path)
            if weights.keys() != upcycling.added().keys():
                raise ValueError("other layers or experts")
        except (IndexError, TypeError, ValueError) as error:
            raise UserError(f"{self.folder / DESCRIPTION} does not describe the weights beside it") from error
        upcycling.load(weights)
        return upcycling
