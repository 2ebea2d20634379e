"""The device and precision that a job really uses."""

from dataclasses import dataclass
from importlib.metadata import version
from typing import Self

import torch

from upsafe.errors import UserError


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def choose(cls, device: str = "auto", dtype: str = "auto") -> Self:
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        if device == "cuda" and not torch.cuda.is_available():
            raise UserError("the device is set to cuda, but torch finds no GPU here")
        if dtype == "auto":
            dtype = "bfloat16" if _has_fast_bfloat16(device) else "float32"
        return cls(torch.device(device), getattr(torch, dtype))

    @property
    def key(self) -> str:
        """What stored work is keyed by. A reinstall must not discard it, so package versions stay out."""
        return f"{self.device.type} {str(self.dtype).removeprefix('torch.')}"

    def describe(self, *packages: str) -> str:
        card = [torch.cuda.get_device_name(self.device)] if self.device.type == "cuda" else []
        versions = (f"{name} {version(name)}" for name in ("transformers", *packages))
        return ", ".join([self.key, *card, f"torch {torch.__version__}", *versions])


def _has_fast_bfloat16(device: str) -> bool:
    # Emulated bfloat16 is several times slower than float32.
    if device == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
