"""The device and precision that a job runs with, once `auto` is resolved."""

from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Self

import torch

from upsafe.errors import UserError


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def choose(cls, device: str = "auto", dtype: str = "auto") -> Self:
        if device not in ("auto", "cpu", "cuda") or dtype not in ("auto", "bfloat16", "float32"):
            expected = "a device of auto, cpu or cuda, and a dtype of auto, bfloat16 or float32"
            raise UserError(f"expected {expected}, but got {device!r} and {dtype!r}")
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        if device == "cuda" and not torch.cuda.is_available():
            raise UserError("the device is set to cuda, but torch finds no GPU here")
        if dtype == "auto":
            dtype = "bfloat16" if _has_fast_bfloat16(device) else "float32"
        return cls(torch.device(device), getattr(torch, dtype))

    @property
    def key(self) -> str:
        """The runtime's part of a store key. It omits package versions, so that a reinstall discards no work."""
        return f"{self.device.type} {self.precision}"

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def uses_kernels(self) -> bool:
        """Whether the transformers backend uses the Triton kernels."""
        return self.device.type == "cuda"

    def describe(self, *packages: str) -> str:
        gpu = [torch.cuda.get_device_name(self.device)] if self.device.type == "cuda" else []
        versions = (f"{name} {version(name)}" for name in ("transformers", *packages))
        return ", ".join([self.key, *gpu, f"torch {torch.__version__}", *versions])


def peak_bytes(device: torch.device) -> int:
    """Return torch's peak GPU memory since the last call or, on a CPU, the process's peak memory since it began."""
    if device.type != "cuda":
        # `getrusage` is not used, because a new process inherits its parent's peak there.
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    peak = torch.cuda.max_memory_reserved(device)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    return peak


def _has_fast_bfloat16(device: str) -> bool:
    # Emulated bfloat16 is several times slower than float32.
    if device == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
