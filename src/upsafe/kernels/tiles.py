"""The sizes of the tiles that the experts' kernels work in: the defaults, the alternatives, and what a build chose."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
import triton

from upsafe.files import read_json
from upsafe.hashing import digest
from upsafe.kernels.shape import CACHE_VARIABLE, KERNELS_VERSION, ExpertShape
from upsafe.progress import say

# Up to this many tokens a layer is bound by reading its weights, which many small programs do fastest.
FEW_TOKENS = 32
LOADS = ("few", "many")
_WIDEST_CHUNK = 128


@dataclass(frozen=True)
class Tiles:
    tokens: int
    columns: int
    # The size of each step along the summed axis. Only for full experts.
    depth: int
    warps: int
    stages: int
    # The most programs that share one tile of tokens along the inner axis. Only for low-rank experts.
    splits: int = 32
    # Whether vLLM's fused MoE was faster than our kernels with these tiles. Only for full experts.
    prefers_vllm: bool = False

    @property
    def options(self) -> dict[str, int]:
        # Left to itself, the assembler may spill a few registers to get down to 128.
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": 255}


def chunk(shape: ExpertShape) -> int:
    """How many of the updates' ranks a program holds at once. With fewer than a tile's tokens, registers spill."""
    return 32 if shape.dtype == "float32" else 64 if shape.width <= 64 else _WIDEST_CHUNK


def candidates(shape: ExpertShape, load: str) -> list[Tiles]:
    """The first is the default. It fits the shared memory of sm_86, and at K = 2 spills no register."""
    sizes: dict[str, list[Any]]
    if shape.rank is None:
        sizes = {
            "few": [(16, 64, 128, 4, 4), (16, 32, 256, 4, 3), (16, 128, 128, 4, 3), (32, 64, 256, 4, 2)],
            "many": [(128, 128, 32, 8, 4), (128, 256, 32, 8, 4), (128, 256, 64, 8, 3), (64, 128, 64, 4, 3)],
        }
    else:
        sizes = {
            "few": [(16, 64, 128, 8, 3), (16, 128, 256, 8, 2, 64), (16, 32, 256, 4, 3, 64), (16, 64, 128, 4, 2, 16)],
            "many": [(32, 64, 128, 8, 2), (32, 128, 128, 8, 2), (32, 32, 128, 4, 2), (16, 64, 128, 8, 3)],
        }
    return list(dict.fromkeys(_fitted(Tiles(*size), shape) for size in sizes[load]))


def _fitted(tiles: Tiles, shape: ExpertShape) -> Tiles:
    """Halve the tiles for float32 and for wide updates, which need more shared memory."""
    if shape.dtype != "float32" and chunk(shape) < _WIDEST_CHUNK:
        return tiles
    tokens, columns, depth = (max(16, size // 2) for size in (tiles.tokens, tiles.columns, tiles.depth))
    return replace(tiles, tokens=tokens, columns=columns, depth=depth)


def choice_file(shape: ExpertShape) -> Path | None:
    """Where a build keeps its choice of tiles for this GPU. None without a GPU or a kernel cache."""
    if not (folder := os.environ.get(CACHE_VARIABLE)) or not torch.cuda.is_available():
        return None
    software = KERNELS_VERSION, str(torch.__version__), triton.__version__
    return Path(folder, "tiles", f"{digest(asdict(shape), torch.cuda.get_device_name(), software)}.json")


def chosen(shape: ExpertShape) -> dict[str, Tiles]:
    if (file := choice_file(shape)) and file.is_file():
        return {load: Tiles(**read_json(file)[load]) for load in LOADS}
    return {load: candidates(shape, load)[0] for load in LOADS}


@cache
def _chosen_once(shape: ExpertShape) -> dict[str, Tiles]:
    if (file := choice_file(shape)) and not file.is_file():
        say(f"no tiles were chosen for {shape} on this GPU and torch, so the defaults are used")
    return chosen(shape)


_forced: list[Tiles] = []


def tiles_for(shape: ExpertShape, n_tokens: int) -> Tiles:
    return _forced[-1] if _forced else _chosen_once(shape)["few" if n_tokens <= FEW_TOKENS else "many"]


@contextmanager
def using(tiles: Tiles) -> Iterator[None]:
    """Force these tiles for every shape and number of tokens."""
    _forced.append(tiles)
    try:
        yield
    finally:
        _forced.pop()
