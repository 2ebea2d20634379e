"""Compiling kernels for a GPU architecture with no GPU, and reading what they need of one."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import triton
from triton.runtime.errors import PTXASError

from upsafe.errors import UserError
from upsafe.kernels import routing, safestart
from upsafe.kernels.launch import compiling_for
from upsafe.kernels.shape import SAFESTART, ExpertShape
from upsafe.kernels.tiles import Tiles, using
from upsafe.kernels.trial import TrialLayer, random_weights
from upsafe.model.routing import TemperatureRule
from upsafe.model.safestart import WindowRule


def compile_routing(architecture: str, n_experts: int, top_k: int, gate: str) -> dict[str, int]:
    logits, pairs, tau = torch.zeros(2, n_experts), torch.zeros(2, 2), torch.zeros(2)
    with _compiling_for(architecture) as compiled:
        if gate == SAFESTART:
            safestart.route(logits, pairs, tau.int(), tau, pairs, WindowRule(top_k))
        else:
            routing.route(logits, tau, TemperatureRule(top_k, gate))
    return _resources(compiled[0])


def compile_experts(architecture: str, shape: ExpertShape, gate: str, tiles: Tiles) -> list[dict[str, Any]]:
    """Every kernel that this layer launches, under transformers or vLLM, for any number of tokens."""
    weights = random_weights(shape.small(), "cpu")
    with _compiling_for(architecture) as compiled, using(tiles):
        for is_fused in (True, False):
            layer = TrialLayer(weights, shape.top_k, gate, 2, is_fused=is_fused)
            layer(layer.random_tokens(2))
    return [{"name": kernel.name, **_resources(kernel)} for kernel in {each.hash: each for each in compiled}.values()]


@contextmanager
def _compiling_for(architecture: str) -> Iterator[list[Any]]:
    try:
        with compiling_for(architecture) as compiled:
            yield compiled
    except PTXASError as error:
        raise UserError(f"kernel.architecture: Triton cannot compile for {architecture}") from error


def _resources(kernel: Any) -> dict[str, int]:
    """Triton learns these only when a GPU loads the kernel, so ask the binary. Spilled registers go on the stack."""
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder) / "kernel.cubin"
        cubin.write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    used = dict(re.findall(r"(REG|STACK):(\d+)", usage))
    return {
        "cubin_bytes": len(kernel.asm["cubin"]),
        "registers": int(used["REG"]),
        "stack_bytes": int(used["STACK"]),
        "shared_bytes": kernel.metadata.shared,
    }
