"""Launching or compiling a kernel, and what the experts need of the original MLP."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import triton
from torch import Tensor, nn
from triton.backends.compiler import GPUTarget

from upsafe.kernels.shape import CACHE_VARIABLE
from upsafe.progress import say

MISS = "is not in the kernel cache"

# Set by `compiling_for`.
_compiled: list[Any] | None = None


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
    with _in_the_cache():
        if _compiled is None:
            kernel[grid](*arguments, **constants)
        else:
            _compiled.append(kernel.warmup(*arguments, grid=grid, **constants))


def precision(dtype: str) -> str:
    """`tl.dot`'s input precision. By default it keeps only 10 bits of a float32. Other types ignore it."""
    return "tf32x3" if dtype == "float32" else "tf32"


@contextmanager
def compiling_for(architecture: str) -> Iterator[list[Any]]:
    """Inside this block `launch` only compiles, with a real launch's cache key. Yields the compiled kernels.

    It needs no GPU. Triton keeps the stand-in driver afterwards, so use it in a process that runs no kernel.
    """
    global _compiled
    triton.runtime.driver.set_active(_AbsentDriver(architecture))
    _compiled = []
    try:
        yield _compiled
    finally:
        _compiled = None


class _AbsentDriver:
    def __init__(self, architecture: str) -> None:
        self._architecture = architecture

    def get_current_device(self) -> str:
        return self._architecture

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", int(self._architecture.removeprefix("sm_")), 32)


@contextmanager
def _in_the_cache() -> Iterator[None]:
    """Point Triton at our cache for one launch only, since vLLM and Inductor have caches of their own."""
    if not (folder := os.environ.get(CACHE_VARIABLE)):
        yield
        return
    listener, triton.knobs.compilation.listener = triton.knobs.compilation.listener, _report_miss
    try:
        with triton.knobs.cache.scope():
            triton.knobs.cache.dir = folder
            yield
    finally:
        triton.knobs.compilation.listener = listener


def _report_miss(*, src: Any, cache_hit: bool, **_: object) -> None:
    if not cache_hit and _compiled is None:
        say(f"{src.name} {MISS} {os.environ[CACHE_VARIABLE]}, so it was compiled")


class Block(Protocol):
    """The original MLP in two halves, which give its result bit for bit. Both return new, contiguous tensors."""

    def up(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The gate projection, the up projection, and the activations that they give."""

    def down(self, activations: Tensor) -> Tensor: ...


class Share(NamedTuple):
    """One tensor-parallel rank's part of the MLP's inner axis, cut as vLLM cuts the base matrices."""

    rank: int
    ranks: int

    def of(self, tensor: Tensor, inner_axis: int) -> Tensor:
        return tensor.chunk(self.ranks, inner_axis)[self.rank]


WHOLE = Share(0, 1)


def constant(tensor: Tensor) -> Tensor:
    """A buffer that vLLM's loader does not look for in the base model's files."""
    return nn.Buffer(tensor.contiguous(), persistent=False)
