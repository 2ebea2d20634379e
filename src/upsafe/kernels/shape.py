"""Which kernels exist, their version, and the shapes that they are built for. This imports no torch or Triton."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from upsafe.hashing import digest, file_sha256

# Change it when the kernels in this package give other results. That discards every answer that they wrote, and the
# choices of tiles. Any new text will do.
KERNELS_VERSION = "fa1014a847f77e6d29ae6f86432ba445"
# Names the folder that kernels are compiled into. Triton's entries hold their own path, so it must not move.
CACHE_VARIABLE = "UPSAFE_KERNEL_CACHE"


_PACKAGE = Path(__file__).parents[1]


def has_routing_kernel(method: str) -> bool:
    """A dial without one runs on PyTorch under transformers, on any device, and vLLM refuses it."""
    return (_PACKAGE / "dials" / method / "kernel.py").is_file()


def source_digest(method: str) -> str:
    """A hash of one dial's kernels and their references, so that an edit to any is built and checked again."""
    shared = [*sorted(_PACKAGE.glob("kernels/*.py")), _PACKAGE / "model/layer.py", _PACKAGE / "model/routing.py"]
    of_dial = [_PACKAGE / "dials" / method / name for name in ("kernel.py", "routing.py")]
    return digest([file_sha256(path) for path in shared + of_dial])


def supports_expert_kernels(config: Any) -> bool:
    """Whether the experts' kernels compute the MLP of a model with this config."""
    has_three_projections = config.model_type in ("llama", "mistral", "qwen2", "qwen3")
    return has_three_projections and config.hidden_act in ("silu", "swish") and not getattr(config, "mlp_bias", False)


@dataclass(frozen=True)
class ExpertShape:
    """`inner` is one tensor-parallel rank's share. Full experts have no `rank`."""

    hidden: int
    inner: int
    n_experts: int
    top_k: int
    rank: int | None
    dtype: str

    @property
    def width(self) -> int:
        """Of all the safety experts' low-rank updates, side by side."""
        return (self.n_experts - 1) * (self.rank or 0)

    def small(self) -> Self:
        """A stand-in that compiles to the same code: Triton asks of these sizes only whether 16 divides them."""
        hidden, inner = min(self.hidden, 144 + self.hidden % 16), min(self.inner, 208 + self.inner % 16)
        return replace(self, hidden=hidden, inner=inner)
