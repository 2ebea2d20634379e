"""Finding a base model, telling which one it is, and loading it. Importing this needs no torch."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from upsafe.errors import UserError
from upsafe.files import read_json
from upsafe.hashing import digest, remembered_sha256
from upsafe.model.chat_settings import TEMPLATE_FILE, ChatSettings, asked_with
from upsafe.model.hub import MODEL_FILES, config_folder, model_folder
from upsafe.model.shape import SPARSE, Shape

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from upsafe.model.runtime import Runtime

# Each has `model.layers[i].mlp`, a block on the residual stream, and a plain linear `lm_head`.
ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3", *SPARSE)
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, TEMPLATE_FILE)


@dataclass(frozen=True)
class AdapterIdentity:
    folder: str
    digest: str
    # It changes the embeddings or the head of a base that has one matrix for both.
    unties: bool = False
    # Of the copy in a shared bundle, whose config names no local path.
    copy_digest: str | None = None

    @classmethod
    def of(cls, folder: Path, unties: bool = False) -> Self:
        files = (folder / name for name in ADAPTER_FILES)
        hashes = {path.name: remembered_sha256(path) for path in files if path.is_file()}
        return cls(str(folder.absolute()), digest(hashes), unties)

    def files(self) -> list[Path]:
        if self.of(folder := Path(self.folder)).digest != (self.copy_digest or self.digest):
            raise UserError(f"the adapter in {folder} is missing or damaged: it does not have its recorded hash")
        return [folder / name for name in ADAPTER_FILES if (folder / name).is_file()]


@dataclass(frozen=True)
class BaseIdentity:
    """A hub repository at a commit, or a local folder (no revision). `digest` covers any adapter and chat settings."""

    source: str
    revision: str | None
    architecture: str
    n_layers: int
    digest: str
    adapter: AdapterIdentity | None = None
    chat: ChatSettings = field(default_factory=dict)

    @classmethod
    def of(cls, described: Mapping[str, Any]) -> Self:
        adapter = described.get("adapter")
        return cls(**{**described, "adapter": adapter and AdapterIdentity(**adapter)})

    def described(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value or key not in ("adapter", "chat")}

    def with_adapter(self, adapter: AdapterIdentity | None) -> Self:
        if adapter is None:
            return self
        whole = digest(self.digest, adapter.digest, *(["unties"] if adapter.unties else []))
        return replace(self, digest=whole, adapter=adapter)

    def with_chat(self, settings: ChatSettings) -> Self:
        """After any adapter."""
        return replace(self, digest=digest(self.digest, settings), chat=settings) if settings else self

    def own_folder(self) -> Path:
        """Without the adapter and the chat settings."""
        return model_folder(self.source, self.revision) if self.revision else Path(self.source)

    def is_in(self, folder: Path) -> bool:
        own = replace(self, digest=folder_digest(folder, str(folder)))
        return own.with_adapter(self.adapter).with_chat(self.chat).digest == self.digest

    def folder(self) -> Path:
        """A plain model, which any backend loads."""
        if not self.is_in(own := self.own_folder()):
            cure = "delete that folder to fetch it again" if self.revision else "undo that, or run the study again"
            raise UserError(f"the model in {own} has changed or is damaged: it does not have its recorded hash; {cure}")
        if self.adapter:
            from upsafe.model.adapters import cached_merge

            own = cached_merge(own, self.adapter)
        return asked_with(own, self.chat)

    def shape(self) -> Shape:
        folder = config_folder(self.source, self.revision) if self.revision else Path(self.source)
        return Shape.of_config(read_config(folder, self.source), self.source)


def identify(model: str, revision: str | None) -> BaseIdentity:
    """A folder, or else a hub repository."""
    if Path(model).is_dir():
        return identify_folder(Path(model))
    if model.startswith((".", "/")) or model.count("/") != 1:
        raise UserError(f"{model} is neither a folder nor a hub id such as Qwen/Qwen2.5-7B-Instruct")
    return identify_repo(model, revision)


def identify_folder(folder: Path) -> BaseIdentity:
    architecture, n_layers = read_architecture(folder, str(folder))
    return BaseIdentity(str(folder.resolve()), None, architecture, n_layers, folder_digest(folder, str(folder)))


def identify_repo(repo: str, revision: str | None) -> BaseIdentity:
    snapshot = config_folder(repo, revision)
    architecture, n_layers = read_architecture(snapshot, repo)
    folder = model_folder(repo, snapshot.name)
    return BaseIdentity(repo, snapshot.name, architecture, n_layers, folder_digest(folder, repo))


def load_model(folder: Path, runtime: "Runtime") -> "PreTrainedModel":
    """The model with every weight frozen."""
    from safetensors import SafetensorError
    from transformers import AutoModelForCausalLM
    from transformers.utils import logging

    logging.disable_progress_bar()
    check_loads_only_hashed_weights(folder)
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype=runtime.dtype, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot load the model in {folder}: {error}") from error
    model, loading = loaded
    # Transformers would fill these with random numbers and go on.
    if missing := sorted(loading["missing_keys"]):
        raise UserError(f"the model in {folder} lacks {len(missing)} weights, such as {missing[0]}")
    frozen: PreTrainedModel = model.to(runtime.device).eval().requires_grad_(False)
    return frozen


def load_for_generation(folder: Path, runtime: "Runtime") -> Any:
    model: Any = load_model(folder, runtime)
    # Given a slice of the hidden states, torch would copy the frozen head once for each row of the batch.
    model.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    return model


def read_config(folder: Path, name: str) -> dict[str, Any]:
    try:
        return dict(read_json(folder / "config.json"))
    except (OSError, TypeError, ValueError) as error:
        cure = "if it is an adapter, name its base as the model and this as its `adapter`"
        raise UserError(f"model {name} has no readable config.json; {cure}") from error


def read_architecture(folder: Path, name: str) -> tuple[str, int]:
    """The architecture and the number of layers, if the model is one that can be upcycled."""
    config = read_config(folder, name)
    if (architecture := config.get("model_type")) not in ARCHITECTURES:
        raise UserError(
            f"model {name} has the architecture '{architecture}'; upsafe supports {', '.join(ARCHITECTURES)}"
        )
    if config.get("quantization_config"):
        raise UserError(
            f"model {name} is quantised; use its full-precision weights, which its model card usually names"
        )
    return architecture, config["num_hidden_layers"]


def model_files(folder: Path) -> list[Path]:
    return sorted({path for pattern in MODEL_FILES for path in folder.glob(pattern) if path.is_file()})


def folder_digest(folder: Path, name: str) -> str:
    hashes = {path: remembered_sha256(path) for path in model_files(folder)}
    if not any(path.suffix == ".safetensors" for path in hashes):
        raise UserError(f"model {name} has no safetensors weights; upsafe does not load pickles")
    check_loads_only_hashed_weights(folder)
    for path, sha256 in hashes.items():
        # The hub's cache names each large file by its hash.
        if re.fullmatch("[0-9a-f]{64}", (stored := path.resolve()).name) and stored.name != sha256:
            raise UserError(f"{path.name} of model {name} is damaged; delete {stored} to fetch it again")
    return digest({path.name: sha256 for path, sha256 in hashes.items()})


def check_loads_only_hashed_weights(folder: Path) -> None:
    """Transformers would apply an adapter that it finds there, and follow a config or index to any file."""
    if (folder / ADAPTER_CONFIG).exists():
        cure = "move its files to a folder of their own, and name that as the model's `adapter` if it is meant"
        raise UserError(f"{folder} holds both a model and an adapter; {cure}")
    named = {read_config(folder, str(folder)).get("transformers_weights")}
    with suppress(OSError, LookupError, ValueError):
        named |= set(read_json(folder / "model.safetensors.index.json")["weight_map"].values())
    if others := sorted(set(filter(None, named)) - {path.name for path in model_files(folder)}):
        raise UserError(f"the weights {others[0]} of {folder} are missing, or not named model*.safetensors")
