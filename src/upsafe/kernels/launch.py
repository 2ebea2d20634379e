"""Launching a kernel from the build's cache, or only compiling it, which needs no GPU."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from upsafe.kernels.source import CACHE_VARIABLE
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
    """A product of float32 would otherwise keep 10 bits of each factor. Other types ignore this."""
    return "tf32x3" if dtype == "float32" else "tf32"


@contextmanager
def compiling_for(architecture: str) -> Iterator[list[Any]]:
    """Launches only compile, and are collected. They take a real launch's path, so that they get its cache key.

    Triton keeps the stand-in for its driver, so use this in a process that runs no kernel.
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
    """For one launch alone, since vLLM and Inductor point Triton at caches of their own."""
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
