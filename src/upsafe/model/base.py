"""Finding a base model, telling which one it is, and loading it. Importing this needs no torch."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from upsafe.errors import UserError
from upsafe.files import read_json
from upsafe.hashing import digest, file_sha256
from upsafe.model.hub import MODEL_FILES, config_folder, model_folder
from upsafe.model.shape import SPARSE, Shape

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from upsafe.model.runtime import Runtime

# Each has `model.layers[i].mlp`, a block on the residual stream, and a plain linear `lm_head`.
ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3", *SPARSE)
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ADAPTER_TEMPLATE = "chat_template.jinja"
ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, ADAPTER_TEMPLATE)


@dataclass(frozen=True)
class AdapterIdentity:
    folder: str
    digest: str

    @classmethod
    def of(cls, folder: Path) -> Self:
        files = (folder / name for name in ADAPTER_FILES)
        return cls(str(folder.absolute()), digest({path.name: file_sha256(path) for path in files if path.is_file()}))

    def files(self) -> list[Path]:
        if self.of(folder := Path(self.folder)).digest != self.digest:
            raise UserError(f"the adapter in {folder} is missing or damaged: it does not have its recorded hash")
        return [folder / name for name in ADAPTER_FILES if (folder / name).is_file()]


@dataclass(frozen=True)
class BaseIdentity:
    """A hub repository at a commit, or a local folder (no revision), and a hash of what it holds, with any adapter."""

    source: str
    revision: str | None
    architecture: str
    n_layers: int
    digest: str
    adapter: AdapterIdentity | None = None

    @classmethod
    def of(cls, described: Mapping[str, Any]) -> Self:
        adapter = described.get("adapter")
        return cls(**{**described, "adapter": adapter and AdapterIdentity(**adapter)})

    def described(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "adapter" or value}

    def with_adapter(self, adapter: AdapterIdentity | None) -> Self:
        return replace(self, digest=digest(self.digest, adapter.digest), adapter=adapter) if adapter else self

    def folder(self) -> Path:
        """A plain model, which any backend loads."""
        own = model_folder(self.source, self.revision) if self.revision else Path(self.source)
        if self.adapter is None:
            return own
        from upsafe.model.adapters import cached_merge

        return cached_merge(own, self.adapter, self.digest)

    def shape(self) -> Shape:
        folder = config_folder(self.source, self.revision) if self.revision else Path(self.source)
        return Shape.of_config(read_config(folder, self.source), self.source)


def identify(model: str, revision: str | None, sha256: Callable[[Path], str] = file_sha256) -> BaseIdentity:
    """A folder, or else a hub repository."""
    if Path(model).is_dir():
        return identify_folder(Path(model), sha256)
    if model.startswith((".", "/")) or model.count("/") != 1:
        raise UserError(f"{model} is neither a folder nor a hub id such as Qwen/Qwen2.5-7B-Instruct")
    return identify_repo(model, revision)


def identify_folder(folder: Path, sha256: Callable[[Path], str] = file_sha256) -> BaseIdentity:
    architecture, n_layers = read_architecture(folder, str(folder))
    return BaseIdentity(str(folder.resolve()), None, architecture, n_layers, _digest(folder, str(folder), sha256))


def identify_repo(repo: str, revision: str | None) -> BaseIdentity:
    snapshot = config_folder(repo, revision)
    architecture, n_layers = read_architecture(snapshot, repo)
    folder = model_folder(repo, snapshot.name)
    return BaseIdentity(repo, snapshot.name, architecture, n_layers, _digest(folder, repo, file_sha256))


def load_model(folder: Path, runtime: "Runtime") -> "PreTrainedModel":
    """The model with every weight frozen."""
    from safetensors import SafetensorError
    from transformers import AutoModelForCausalLM
    from transformers.utils import logging

    logging.disable_progress_bar()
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


def _digest(folder: Path, name: str, sha256: Callable[[Path], str]) -> str:
    files = {path for pattern in MODEL_FILES for path in folder.glob(pattern) if path.is_file()}
    if not any(path.suffix == ".safetensors" for path in files):
        raise UserError(f"model {name} has no safetensors weights; upsafe does not load pickles")
    return digest({path.name: sha256(path) for path in files})
