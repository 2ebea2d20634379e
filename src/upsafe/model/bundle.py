"""A bundle is a folder with what training added, how to route it, and which base model it belongs to."""

import re
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from upsafe.errors import UserError
from upsafe.files import BUNDLE_JSON, BUNDLE_WEIGHTS, atomic, read_json, write_json
from upsafe.hashing import cache_folder, digest, file_sha256
from upsafe.model.base import BaseIdentity
from upsafe.model.folder import hub_folder
from upsafe.model.layer import Upcycling
from upsafe.model.routing import Routing, Weights

FORMAT = 5
# The keys of bundle.json after `format_version`, in the order in which they are written.
_KEYS = (
    *("method", "base", "layers", "n_experts", "routing"),
    *("weights_sha256", "training", "rank", "calibration", "decided_by_score", "certificate"),
)
_ADAPTER = "adapter"
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\S+))?")
FITTED_ON = "gate.fitted_on"
# A routing that was calibrated again, with the entries of the weights that this changed.
Recalibrated = tuple[Routing, Weights]


@dataclass(frozen=True)
class Certificate:
    """The τ that a study certified, and under which conditions. `bundle_key` ties it to the certified bundle."""

    tau: float
    # `temperature`, `top_p` and `max_new_tokens`.
    decoding: dict[str, Any]
    # `harm`, `over_refusal` and `risk`.
    limits: dict[str, float]
    harm_metric: str
    judges: list[dict[str, Any]]
    uses_system_prompt: bool
    # None unless the study asked to share them.
    system_prompts: list[str] | None
    on_test: str
    study: str
    bundle_key: str = ""

    def describe(self) -> str:
        harm = self.harm_metric.removesuffix("ful")
        limits = f"{100 * self.limits['harm']:g} % {harm} and {100 * self.limits['over_refusal']:g} % over-refusal"
        return f"τ = {self.tau:g} is certified for at most {limits}"


@dataclass(frozen=True)
class PrivateFacts:
    """What a shared bundle leaves out. It is kept in the cache of the user who made the bundle."""

    # Where the base model is, if it is not on a hub.
    base_folder: str | None = None
    # The benign behaviours that a gate was fitted on.
    fitted_on: list[str] | None = None
    # The behaviours that `upsafe calibrate` or `upsafe rebase` fitted its thresholds on.
    calibrated_on: list[str] | None = None
    # The `system_key` of each system prompt among those, if they are few.
    system_prompts: list[str] | None = None

    @classmethod
    def recall(cls, bundle_key: str) -> Self:
        with suppress(OSError, TypeError, ValueError):
            return cls(**read_json(_file(bundle_key)))
        return cls()

    def remember(self, bundle_key: str) -> None:
        # If the cache cannot be written, this user has to name the base model, as anyone else does.
        with suppress(OSError):
            write_json(_file(bundle_key), asdict(self))


def _file(bundle_key: str) -> Path:
    return cache_folder() / "bundles" / f"{bundle_key}.json"


def save_weights(path: Path, weights: Mapping[str, Tensor]) -> None:
    with atomic(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode
        try:
            save_file({name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}, partial)
        except SafetensorError as error:
            raise UserError(f"cannot write {path}: {error}") from error
        # Safetensors makes its files private, which would lock colleagues out of a shared results folder.
        partial.chmod(mode)


def as_fitted_on(behaviour_ids: Iterable[str]) -> dict[str, Tensor]:
    """The ids of the benign behaviours that a gate was fitted on, kept with it so that no calibration uses them."""
    return {FITTED_ON: torch.tensor([list(bytes.fromhex(each)) for each in sorted(behaviour_ids)], dtype=torch.uint8)}


@dataclass(frozen=True)
class Bundle:
    folder: Path
    base: BaseIdentity
    layers: list[int]
    n_experts: int
    routing: Routing
    weights_sha256: str
    training: dict[str, Any]
    rank: int | None = None
    certificate: Certificate | None = None
    # Set only if the bundle is of an earlier format and answers differently now: the key that it had then, and the
    # certificate for those answers.
    former_key: str | None = None
    former_certificate: Certificate | None = None

    @classmethod
    def create(cls, folder: Path, weights: Mapping[str, Tensor], **fields: Any) -> Self:
        save_weights(folder / BUNDLE_WEIGHTS, weights)
        bundle = cls(folder, weights_sha256=file_sha256(folder / BUNDLE_WEIGHTS), **fields)
        if bundle.certificate:
            bundle = replace(bundle, certificate=replace(bundle.certificate, bundle_key=bundle.key))
        fields = asdict(bundle) | bundle.routing.described() | {"base": bundle.base.described()}
        fields["decided_by_score"] = bundle.routing.is_decided_by_score
        description = {key: fields[key] for key in _KEYS}
        shutil.rmtree(folder / _ADAPTER, ignore_errors=True)
        if bundle.base.adapter:
            description["base"]["adapter"]["folder"] = _ADAPTER
            (folder / _ADAPTER).mkdir()
            for file in bundle.base.adapter.files():
                shutil.copyfile(file, folder / _ADAPTER / file.name)
        write_json(folder / BUNDLE_JSON, {"format_version": FORMAT, **description})
        return bundle

    @classmethod
    def find(cls, name: str | Path) -> Self:
        """Open a folder, or else download a hub id with an optional @REVISION."""
        hub_id = _HUB_ID.fullmatch(str(name))
        if not hub_id or Path(name).exists():
            return cls.open(Path(name))
        try:
            folder = hub_folder(hub_id[1], hub_id[2], (BUNDLE_JSON, BUNDLE_WEIGHTS, f"{_ADAPTER}/*"))
        except UserError as error:
            raise UserError(f"{name} is no folder here, and no bundle on the hub: {error}") from error
        return cls.open(folder)

    @classmethod
    def open(cls, folder: Path) -> Self:
        if not (folder / BUNDLE_JSON).is_file():
            raise UserError(f"{folder} is not a bundle: it has no {BUNDLE_JSON}")
        try:
            fields = read_json(folder / BUNDLE_JSON)
            if (version := fields.pop("format_version")) > FORMAT:
                raise UserError(
                    f"{folder} has bundle format {version}, and this upsafe reads up to {FORMAT}; upgrade it"
                )
            if adapter := fields["base"].get("adapter"):
                adapter["folder"] = str((folder / _ADAPTER).absolute())
            try:
                routing = Routing.from_description(fields)
            except UserError as error:
                raise UserError(f"{folder}: {error}") from error
            nested: dict[str, Any] = {"routing": routing, "base": BaseIdentity.of(fields["base"])}
            # The routing holds these two.
            del fields["method"]
            fields.pop("calibration", None)
            # A copy of what the routing says, for readers that must not import torch.
            if fields.pop("decided_by_score", False) != routing.is_decided_by_score:
                raise ValueError("decided_by_score does not fit the routing")
            if fields.get("certificate"):
                nested["certificate"] = Certificate(**fields["certificate"])
            bundle = cls(folder, **(fields | nested))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"{folder / BUNDLE_JSON} is damaged ({error!r})") from error
        if version < FORMAT and (former := bundle._key_with(fields["routing"])) != bundle.key:
            bundle = replace(bundle, certificate=None, former_key=former, former_certificate=bundle.certificate)
        certificate = bundle.certificate or bundle.former_certificate
        if certificate and certificate.bundle_key != (bundle.former_key or bundle.key):
            raise UserError(
                f"{folder / BUNDLE_JSON} was edited after it was certified; undo that, or delete its certificate"
            )
        return bundle

    @property
    def key(self) -> str:
        """A hash of all that decides the bundle's answers."""
        return self._key_with(self.routing.described()["routing"])

    @property
    def default_tau(self) -> float:
        # An upgrade ends a certificate, and must not also change which requests are touched.
        certificate = self.certificate or self.former_certificate
        return certificate.tau if certificate else self.routing.typical_tau

    @property
    def migration_warning(self) -> str | None:
        if not self.former_key:
            return None
        changed = f"{self.folder} is of an earlier release: it touches the same requests, but their answers now differ"
        if not (lapsed := self.former_certificate):
            return f"{changed}; train it again for today's method"
        cure = "train it again, or certify it in a study with `method: bundle`"
        return f"{changed}, so its certificate for τ = {lapsed.tau:g} no longer holds; {cure}"

    def _key_with(self, routing: Mapping[str, Any]) -> str:
        return digest(self.routing.method, self.base.digest, self.weights_sha256, routing)

    def base_folder(self, copy: Path | None = None) -> Path:
        """Where the base model is, as the bundle was trained on it. It is checked by its hash."""
        if self.base.revision and copy is None:
            return self.base.folder()
        if not (folder := copy or Path(self.private_facts().base_folder or self.base.source)).is_dir():
            hint = "name a copy of it with --base, or `base=` in Python"
            raise UserError(f"the base model of {self.folder} is not in {folder}; {hint}")
        if not self.base.is_in(folder):
            raise UserError(f"the model in {folder} is not the one that {self.folder} was trained on")
        return replace(self.base, source=str(folder.resolve()), revision=None).folder()

    def private_facts(self) -> PrivateFacts:
        """A bundle in a study holds them itself. An exported copy takes them from there, or from the user's cache."""
        self.check_weights()
        saved = self.open(self.folder)
        original, facts = saved._in_its_study() or saved, PrivateFacts.recall(saved.former_key or saved.key)
        # `self` comes before the saved bundle, since `moved_to` may have given it another base model.
        sources = (each.base.source for each in (self, original) if Path(each.base.source).is_absolute())
        base_folder = next(sources, facts.base_folder)
        with safe_open(original.folder / BUNDLE_WEIGHTS, "pt") as file:
            rows = file.get_tensor(FITTED_ON).tolist() if FITTED_ON in file.keys() else None  # noqa: SIM118
        fitted_on = facts.fitted_on if rows is None else [bytes(row).hex() for row in rows]
        return replace(facts, base_folder=base_folder, fitted_on=fitted_on)

    def _in_its_study(self) -> Self | None:
        match self.folder.resolve().parts:
            case [*study, "export", model, variant] if (original := Path(*study, "bundles", model, variant)).is_dir():
                with suppress(UserError):
                    bundle = self.open(original)
                    if (bundle.base.digest, bundle.training) == (self.base.digest, self.training):
                        bundle.check_weights()
                        return bundle
        return None

    def check_weights(self) -> None:
        path = self.folder / BUNDLE_WEIGHTS
        if not path.is_file() or file_sha256(path) != self.weights_sha256:
            hint = "copy it again, or if a study made it, delete it and run that again"
            raise UserError(f"{path} is missing or damaged: it does not have the hash in {BUNDLE_JSON}; {hint}")

    def weights(self) -> dict[str, Tensor]:
        self.check_weights()
        weights = self.routing.migrated(load_file(self.folder / BUNDLE_WEIGHTS))
        if not self.routing.matches_weights(weights):
            raise self._not_described()
        return weights

    def is_parameter(self, name: str) -> bool:
        """Whether this entry of the weights file was trained."""
        return name not in (FITTED_ON, *self.routing.buffers)

    def apply_to(self, model: Any, weights: Weights | None = None) -> Upcycling:
        """Upcycle the model in place. Pass `weights` if they are loaded already."""
        weights = weights or self.weights()
        try:
            upcycling = Upcycling(model, self.layers, self.n_experts, self.rank)
            # Names that start with "gate." belong to the routing.
            shapes = {name: weight.shape for name, weight in weights.items() if not name.startswith("gate.")}
            if shapes != {name: parameter.shape for name, parameter in upcycling.added().items()}:
                raise ValueError("other layers or experts")
        except (IndexError, TypeError, ValueError) as error:
            raise self._not_described() from error
        upcycling.load(weights)
        return upcycling

    def moved_to(self, base: BaseIdentity) -> Self:
        """The same bundle on a further-trained copy of its base. Only the shapes can be checked."""
        ours, theirs = (f"a {each.architecture} of {each.n_layers} layers" for each in (self.base, base))
        width, own_width = base.shape().hidden, self.weights()[f"layers.{self.layers[0]}.router"].shape[1]
        if (ours, own_width) != (theirs, width):
            sizes = f"{theirs} and width {width}, and {self.folder} is for {ours} and width {own_width}"
            raise UserError(f"{base.source} is {sizes}; train a dial for it")
        earlier = [*self.training.get("rebased_from", []), self.base.described()]
        training = self.training | {"rebased_from": earlier}
        return replace(self, base=base, routing=self.routing.moved_to(base), training=training, certificate=None)

    def contents(self, fitted: Recalibrated | None = None) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The weights and fields for a copy of the bundle, recalibrated if `fitted` is given, and uncertified."""
        weights = self.weights()
        left_out = "folder", "weights_sha256", "certificate", "former_key", "former_certificate"
        fields = {name: value for name, value in vars(self).items() if name not in left_out}
        if fitted:
            fields["routing"] = fitted[0]
            weights |= fitted[1]
        return weights, fields

    def saved(self, folder: Path, fitted: Recalibrated | None = None) -> Self:
        weights, fields = self.contents(fitted)
        return self.create(folder, weights, **fields)

    def _not_described(self) -> UserError:
        return UserError(f"{self.folder / BUNDLE_JSON} does not describe the weights beside it")
