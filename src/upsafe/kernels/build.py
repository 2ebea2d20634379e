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
from upsafe.kernels import routing, safestart
from upsafe.kernels.check import SAFESTART, TOLERANCE
from upsafe.kernels.source import source_digest

FORMAT = 1
_ARGUMENT_TYPES = {
    "logits_ptr": "*fp32",
    "scores_ptr": "*fp32",
    "offsets_ptr": "*i32",
    "thresholds_ptr": "*fp32",
    "tau_ptr": "*fp32",
    "weights_ptr": "*fp32",
    "experts_ptr": "*i32",
    "n_tokens": "i32",
    "n_levels": "i32",
    "window": "i32",
    "level_scale": "fp32",
    "bias_scale": "fp32",
    "delta": "fp32",
}


def build(architecture: str, shapes: Iterable[tuple[int, int]], device: str) -> dict[str, Any]:
    """Compile and check the paper's two gates and SafeStart's for each (experts, top K), and return the manifest."""
    variants: list[dict[str, Any]] = [
        {"n_experts": n_experts, "top_k": top_k, "gate": gate}
        for n_experts, top_k in shapes
        for gate in ("equation", "released", SAFESTART)
    ]
    compiled = [_compile(architecture, **variant) for variant in variants]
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


def _compile(architecture: str, n_experts: int, top_k: int, gate: str) -> dict[str, int]:
    if gate == SAFESTART:
        function, constants = safestart.safestart_kernel, safestart.constants(n_experts, top_k)
    else:
        function, constants = routing.routing_kernel, routing.constants(n_experts, top_k, gate)
    signature = {name: "constexpr" if name in constants else _ARGUMENT_TYPES[name] for name in function.arg_names}
    source = ASTSource(function, signature, constants)
    target = GPUTarget("cuda", int(architecture.removeprefix("sm_")), 32)
    try:
        kernel = triton.compile(source, target, routing.OPTIONS)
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
