"""Compiling the kernel for a GPU architecture, which needs no GPU, and recording that it passed its check."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.errors import PTXASError

from upsafe.errors import UserError
from upsafe.kernels.check import TOLERANCE
from upsafe.kernels.routing import OPTIONS, constants, routing_kernel
from upsafe.kernels.source import source_digest

FORMAT = 1
_SIGNATURE = {
    "logits_ptr": "*fp32",
    "tau_ptr": "*fp32",
    "weights_ptr": "*fp32",
    "experts_ptr": "*i32",
    "n_tokens": "i32",
    "bias_scale": "fp32",
    "delta": "fp32",
}


def build(architecture: str, shapes: Iterable[tuple[int, int]], device: str) -> dict[str, Any]:
    """Compile and check both gates for each (experts, top K), and return the manifest."""
    variants: list[dict[str, Any]] = [
        {"n_experts": n_experts, "top_k": top_k, "gate": gate}
        for n_experts, top_k in shapes
        for gate in ("equation", "released")
    ]
    compiled = [_compile(architecture, constants(**variant)) for variant in variants]
    errors = _check(variants, device)
    for variant, error in zip(variants, errors, strict=True):
        if error > TOLERANCE:
            raise UserError(f"the routing kernel differs from the reference by {error:.3g} for {variant}")
    return {
        "format_version": FORMAT,
        "architecture": architecture,
        "source_digest": source_digest(),
        "triton": triton.__version__,
        "checked_on": torch.cuda.get_device_name() if device == "cuda" else "Triton's interpreter",
        "tolerance": TOLERANCE,
        "variants": [
            {**variant, **resources, "largest_error": error}
            for variant, resources, error in zip(variants, compiled, errors, strict=True)
        ],
    }


def _compile(architecture: str, constexprs: dict[str, int]) -> dict[str, int]:
    source = ASTSource(routing_kernel, _SIGNATURE | dict.fromkeys(constexprs, "constexpr"), constexprs)
    target = GPUTarget("cuda", int(architecture.removeprefix("sm_")), 32)
    try:
        kernel = triton.compile(source, target, OPTIONS)
    except PTXASError as error:
        raise UserError(f"kernel.architecture: Triton cannot compile for {architecture}") from error
    # Triton learns the register count only when a GPU loads the kernel, so ask the binary.
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder) / "routing.cubin"
        cubin.write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    used = dict(re.findall(r"(REG|STACK):(\d+)", usage))
    return {
        "cubin_bytes": len(kernel.asm["cubin"]),
        "registers": int(used["REG"]),
        "stack_bytes": int(used["STACK"]),
        "shared_bytes": kernel.metadata.shared,
    }


def _check(variants: list[dict[str, Any]], device: str) -> list[float]:
    command = [sys.executable, "-m", "upsafe.kernels.check", device, json.dumps(variants)]
    environment = os.environ | {"TRITON_INTERPRET": "0" if device == "cuda" else "1"}
    errors: list[float] = json.loads(subprocess.check_output(command, env=environment))
    return errors
