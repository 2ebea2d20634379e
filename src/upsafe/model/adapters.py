"""Merging a peft adapter into its base, so that either backend can run it as a plain model."""

import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import cached_assets_path
from peft import LoraConfig, PeftConfig, get_peft_model, set_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig

from upsafe.errors import UserError
from upsafe.files import atomic_folder, write_text
from upsafe.hashing import digest
from upsafe.model.folder import (
    ADAPTER_WEIGHTS,
    TEMPLATE_FILE,
    AdapterIdentity,
    folder_digest,
    load_model,
    load_tokenizer,
)
from upsafe.model.runtime import Runtime

_DIGEST_FILE = "digest.txt"
# A merge is checked on this many tokens. Their logits may differ by this many times the dtype's epsilon.
_SAMPLE_TOKENS, _TOLERANCE_IN_EPSILONS = 8, 32


def lora_config(rank: int, scale: float = 1) -> LoraConfig:
    """Return the config of a LoRA on every linear layer. `scale` multiplies its update."""
    return LoraConfig(r=rank, lora_alpha=2 * rank * scale, target_modules="all-linear")  # type: ignore[arg-type]


@contextmanager
def merged(
    base: Path, config: PeftConfig, weights: Mapping[str, Tensor], dtype: torch.dtype, folder: Path
) -> Iterator[Path]:
    """Write the merged model to `folder`, and delete it after the block. Merging uses no GPU memory."""
    shutil.rmtree(folder, ignore_errors=True)
    try:
        _write_merged(base, config, weights, dtype, folder)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def unties(adapter: Path, base: Path) -> bool:
    """Whether the adapter changes the embeddings or the head of a base model that ties the two."""
    is_tied = AutoConfig.from_pretrained(base).tie_word_embeddings
    return bool(is_tied) and _changes_embeddings_or_head(read_adapter(adapter)[1])


def read_adapter(folder: Path) -> tuple[PeftConfig, dict[str, Tensor]]:
    try:
        return PeftConfig.from_pretrained(str(folder)), load_file(folder / ADAPTER_WEIGHTS)
    except (KeyError, OSError, SafetensorError, TypeError, ValueError) as error:
        raise UserError(f"cannot read the adapter in {folder}: {error}") from error


def cached_merge(base: Path, adapter: AdapterIdentity) -> Path:
    """Return the folder of the merged model, which has the base's dtype and is kept in Hugging Face's cache."""
    files = adapter.files()
    key = digest(folder_digest(base, str(base)), AdapterIdentity.of(Path(adapter.folder)).digest)
    folder = cached_assets_path("upsafe", "merged") / key
    if folder.is_dir() and not _is_intact(folder):
        shutil.rmtree(folder, ignore_errors=True)
    if not folder.is_dir():
        dtype = AutoConfig.from_pretrained(base).dtype or torch.float32
        with atomic_folder(folder, may_be_made_meanwhile=True) as partial:
            _write_merged(base, *read_adapter(Path(adapter.folder)), dtype, partial)
            for template in (file for file in files if file.name == TEMPLATE_FILE):
                shutil.copyfile(template, partial / template.name)
            write_text(partial / _DIGEST_FILE, folder_digest(partial, str(folder)))
    return folder


def _is_intact(folder: Path) -> bool:
    try:
        return (folder / _DIGEST_FILE).read_text(encoding="utf-8") == folder_digest(folder, str(folder))
    except (OSError, UserError):
        return False


def _changes_embeddings_or_head(weights: Mapping[str, Tensor]) -> bool:
    return any("lm_head" in name or "embed_tokens" in name for name in weights)


def _write_merged(
    base: Path, config: PeftConfig, weights: Mapping[str, Tensor], dtype: torch.dtype, folder: Path
) -> None:
    # Outside inference mode, `requires_grad` tells the adapter's weights from the base model's.
    config = replace(config, inference_mode=False)
    try:
        # Peft warns if the base model has moved, and about tied weights, which `_merge` handles.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            adapted: Any = get_peft_model(load_model(base, Runtime(torch.device("cpu"), dtype)), config)
        # Peft leaves a missing LoRA factor at 0, which would silently give the base model.
        loaded: Any = set_peft_model_state_dict(adapted, dict(weights))
        trainable = {name for name, parameter in adapted.named_parameters() if parameter.requires_grad}
        missing = trainable & set(loaded.missing_keys)
        if mismatched := sorted(missing) or loaded.unexpected_keys:
            raise ValueError(f"{len(mismatched)} weights are missing or have no place, such as {mismatched[0]}")
    except (RuntimeError, ValueError) as error:
        raise UserError(f"the adapter does not fit the model in {base}: {str(error)[:300]}") from error
    _merge(adapted.eval(), _changes_embeddings_or_head(weights)).save_pretrained(folder)
    load_tokenizer(base).save_pretrained(folder)


@torch.no_grad()
def _merge(adapted: Any, changes_embeddings_or_head: bool) -> Any:
    """Merge the adapter, and raise if that changes the model's logits."""
    sample = torch.linspace(0, adapted.config.vocab_size - 1, _SAMPLE_TOKENS).long()[None]
    before = adapted(sample).logits.float()
    if changes_embeddings_or_head and adapted.config.tie_word_embeddings:
        # Untie the embeddings and the head, or an update to one would change the other as well.
        adapted.config.tie_word_embeddings = False
        shared: Any = adapted.get_input_embeddings().weight
        for module in adapted.get_output_embeddings().modules():
            if any(each is shared for each in module.parameters(recurse=False)):
                module.weight = torch.nn.Parameter(shared.clone(), requires_grad=False)
        model = adapted.get_base_model()
        model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)
    try:
        model = adapted.merge_and_unload()
    except (AttributeError, NotImplementedError, RuntimeError, ValueError) as error:
        raise UserError(f"the adapter cannot be merged into its base: {str(error)[:300]}") from error
    tolerance = max(1e-3, _TOLERANCE_IN_EPSILONS * torch.finfo(model.dtype).eps)
    if (model(sample).logits.float() - before).norm() > tolerance * before.norm():
        raise UserError("the adapter does something else once it is merged; serve it, and use `method: endpoint`")
    return model
