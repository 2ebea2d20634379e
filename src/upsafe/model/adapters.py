"""Merging a peft adapter into its base, so that either backend can run it as a plain model."""

import shutil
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
from tokenizers import Tokenizer
from torch import Tensor
from transformers import AutoConfig

from upsafe.errors import UserError
from upsafe.files import atomic_folder
from upsafe.hashing import digest
from upsafe.model.base import ADAPTER_TEMPLATE, ADAPTER_WEIGHTS, AdapterIdentity, load_model
from upsafe.model.chat import load_tokenizer
from upsafe.model.runtime import Runtime


def lora_config(rank: int, scale: float = 1) -> LoraConfig:
    """`scale` multiplies the update."""
    return LoraConfig(r=rank, lora_alpha=2 * rank * scale, target_modules="all-linear")  # type: ignore[arg-type]


@contextmanager
def merged(
    base: Path, config: PeftConfig, weights: Mapping[str, Tensor], dtype: torch.dtype, folder: Path
) -> Iterator[Path]:
    """Fills `folder` for the length of the block. The card is left to the backend."""
    shutil.rmtree(folder, ignore_errors=True)
    try:
        _write(base, config, weights, dtype, folder)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def read_adapter(folder: Path) -> tuple[PeftConfig, dict[str, Tensor]]:
    try:
        return PeftConfig.from_pretrained(str(folder)), load_file(folder / ADAPTER_WEIGHTS)
    except (KeyError, OSError, SafetensorError, TypeError, ValueError) as error:
        raise UserError(f"cannot read the adapter in {folder}: {error}") from error


def cached_merge(base: Path, adapter: AdapterIdentity, key: str) -> Path:
    """Kept in Hugging Face's cache, beside the models. It has the base's own precision."""
    folder = cached_assets_path("upsafe", "merged") / digest(key)
    if not folder.is_dir():
        files, dtype = adapter.files(), AutoConfig.from_pretrained(base).dtype or torch.float32
        try:
            with atomic_folder(folder) as partial:
                _check_tokens(base, Path(adapter.folder))
                _write(base, *read_adapter(Path(adapter.folder)), dtype, partial)
                for template in (file for file in files if file.name == ADAPTER_TEMPLATE):
                    shutil.copyfile(template, partial / template.name)
        except UserError:
            # Another process may have been faster.
            if not folder.is_dir():
                raise
    return folder


def _check_tokens(base: Path, adapter: Path) -> None:
    if (own := adapter / "tokenizer.json").is_file():
        added = Tokenizer.from_file(str(own)).get_vocab().keys() - load_tokenizer(base).get_vocab().keys()
        if added:
            raise UserError(f"the adapter in {adapter} adds the token {min(added)!r}; merge it, and name that model")


def _write(base: Path, config: PeftConfig, weights: Mapping[str, Tensor], dtype: torch.dtype, folder: Path) -> None:
    # So that its weights are those that need a gradient.
    config = replace(config, inference_mode=False)
    try:
        adapted: Any = get_peft_model(load_model(base, Runtime(torch.device("cpu"), dtype)), config)
        # Peft would leave a missing factor at 0, and the base model would pass for the adapted one.
        loaded: Any = set_peft_model_state_dict(adapted, dict(weights))
        own = {name for name, parameter in adapted.named_parameters() if parameter.requires_grad}
        missing = own & set(loaded.missing_keys)
        if odd := sorted(missing) or loaded.unexpected_keys:
            raise ValueError(f"{len(odd)} weights are missing or have no place, such as {odd[0]}")
    except (RuntimeError, ValueError) as error:
        raise UserError(f"the adapter does not fit the model in {base}: {str(error)[:300]}") from error
    adapted.merge_and_unload().save_pretrained(folder)
    load_tokenizer(base).save_pretrained(folder)
