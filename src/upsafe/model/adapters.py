"""Merging a peft adapter into its base, so that either backend can run it as a plain model."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from torch import Tensor

from upsafe.errors import UserError
from upsafe.model.base import load_model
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


def _write(base: Path, config: PeftConfig, weights: Mapping[str, Tensor], dtype: torch.dtype, folder: Path) -> None:
    try:
        adapted: Any = get_peft_model(load_model(base, Runtime(torch.device("cpu"), dtype)), config)
        # Peft would leave a missing factor at 0, and the base model would pass for the adapted one.
        missing = get_peft_model_state_dict(adapted, save_embedding_layers=False).keys() - weights.keys()
        loaded: Any = set_peft_model_state_dict(adapted, dict(weights))
        if odd := sorted(missing) or loaded.unexpected_keys:
            raise ValueError(f"{len(odd)} weights are missing or have no place, such as {odd[0]}")
    except (RuntimeError, ValueError) as error:
        raise UserError(f"the adapter does not fit the model in {base}: {str(error)[:300]}") from error
    adapted.merge_and_unload().save_pretrained(folder)
    load_tokenizer(base).save_pretrained(folder)
