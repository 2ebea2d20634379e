"""Building a study's kernels: choosing tile sizes if there is a GPU, compiling into the cache, and checking."""

import json
import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy
import torch
import triton
import triton.testing
from packaging.version import Version
from triton.runtime.errors import PTXASError

from upsafe.dials.safestart import kernel as safestart
from upsafe.dials.safestart.routing import WindowRule
from upsafe.dials.upsafe import kernel as routing
from upsafe.errors import UserError, exit_on_user_error, one_line
from upsafe.files import write_json
from upsafe.kernels.checks import TOLERANCE, TOLERANCES, TrialLayer, error_of, random_weights, reference_layer
from upsafe.kernels.launch import compiling_for
from upsafe.kernels.shape import CACHE_VARIABLE, GATES, SAFESTART, ExpertShape, source_digest
from upsafe.kernels.tiles import LOADS, Tiles, candidates, choice_file, chosen, using
from upsafe.model.routing import TemperatureRule
from upsafe.progress import say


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


_TOKENS = {"few": 8, "many": 1024}

Timer = Callable[[Callable[[], object]], float]


def replayed_milliseconds(call: Callable[[], object]) -> float:
    return float(triton.testing.do_bench_cudagraph(call, return_mode="median"))


def fastest(shape: ExpertShape, load: str, device: str, timer: Timer = replayed_milliseconds) -> Tiles:
    """With every token routed, since one that is not costs the same under any tiles."""
    weights = random_weights(shape, device)
    layer, reference = TrialLayer(weights, shape.top_k, "equation", _TOKENS[load]), reference_layer(shape, weights)
    layer.tokens.tau.fill_(0.5)
    tokens = layer.random_tokens(_TOKENS[load])

    def time_of(tiles: Tiles) -> float:
        try:
            with using(tiles):
                if (error := error_of(layer, reference, tokens, keeps_rows=False)) <= TOLERANCES[shape.dtype]:
                    return timer(lambda: layer(tokens))
            reason = f"it differs from the reference by {error:.3g}"
        # Such as too little shared memory. Whatever stops one candidate must not stop the others.
        except Exception as failure:
            reason = one_line(repr(failure))
        say(f"left out {tiles}: {reason}")
        return math.inf

    times = {tiles: time_of(tiles) for tiles in candidates(shape, load)}
    if times[best := min(times, key=times.__getitem__)] == math.inf:
        raise UserError(f"no tiles work on this card for {shape}")
    fused = replace(best, prefers_vllm=True)
    return fused if shape.rank is None and find_spec("vllm") and time_of(fused) < times[best] else best


# A function of this package as MODULE.NAME, and its arguments by name.
Call = tuple[str, Mapping[str, Any]]

_CLASSES: dict[str, Callable[..., object]] = {"shape": ExpertShape, "tiles": Tiles}


def in_a_process(calls: Sequence[Call], **variables: str) -> list[Any]:
    """Each call's result, as JSON gives it back."""
    if not calls:
        return []
    command, environment = [sys.executable, "-P", "-m", __name__], os.environ | {"TRITON_INTERPRET": "0"} | variables
    run = subprocess.run(
        command, input=json.dumps(calls, default=asdict), env=environment, stdout=subprocess.PIPE, text=True
    )
    if run.returncode:
        raise UserError(f"building the kernels failed with status {run.returncode}; the cause is above")
    # vLLM logs to standard output.
    results: list[Any] = json.loads(run.stdout.splitlines()[-1])
    return results


def _result(function: str, arguments: Mapping[str, Any]) -> Any:
    module, name = function.split(".")
    typed = {key: _CLASSES[key](**value) if key in _CLASSES else value for key, value in arguments.items()}
    return getattr(import_module(f"upsafe.kernels.{module}"), name)(**typed)


if __name__ == "__main__":
    with exit_on_user_error():
        print(json.dumps([_result(*call) for call in json.load(sys.stdin)], default=asdict))

FORMAT = 1


def build(
    architecture: str,
    layers: Sequence[tuple[ExpertShape, str]],
    device: str,
    is_kept: Callable[[Path], bool] = Path.is_file,
) -> dict[str, Any]:
    """The manifest of a build for layers of these shapes and gates. Tiles whose file `is_kept` stay as chosen."""
    if device == "cuda":
        _tune(dict.fromkeys(shape for shape, _ in layers), is_kept)
    elif Version(triton.__version__) < Version("3.7") and Version(numpy.__version__) >= Version("2.4"):
        raise UserError("with no GPU the kernels are checked in Triton's interpreter: use triton>=3.7, or numpy<2.4")
    routings = [
        {"n_experts": n_experts, "top_k": top_k, "gate": gate}
        for n_experts, top_k in sorted({(shape.n_experts, shape.top_k) for shape, _ in layers})
        for gate in GATES
    ]
    tiled: list[dict[str, Any]] = [
        {"shape": shape, "gate": gate, "tiles": tiles} for shape, gate in layers for tiles in chosen(shape).values()
    ]
    checked = [each | {"shape": _checked_as(each["shape"], device)} for each in tiled]
    # vLLM's fused MoE may be chosen, and SafeStart still needs ours.
    ours = [each | {"tiles": replace(each["tiles"], prefers_vllm=False)} for each in tiled]
    compiled = _each_once(
        [("build.compile_routing", each | {"architecture": architecture}) for each in routings]
        + [("build.compile_experts", each | {"architecture": architecture}) for each in ours]
    )
    errors = _each_once(
        [("checks.routing_error", each | {"device": device}) for each in routings]
        + [("checks.experts_error", each | {"device": device}) for each in checked],
        TRITON_INTERPRET=str(int(device != "cuda")),
    )
    tolerances = [TOLERANCE] * len(routings) + [TOLERANCES[each["shape"].dtype] for each in checked]
    for variant, error, tolerance in zip(routings + checked, errors, tolerances, strict=True):
        if error > tolerance:
            raise UserError(f"a kernel differs from the reference by {error:.3g} for {variant}")
    n = len(routings)
    return {
        "format_version": FORMAT,
        "architecture": architecture,
        "source_digest": source_digest(),
        "triton": triton.__version__,
        "checked_on": torch.cuda.get_device_name() if device == "cuda" else "Triton's interpreter",
        "tolerance": TOLERANCE,
        "variants": [
            {**variant, **resources, "largest_error": error}
            for variant, resources, error in zip(routings, compiled[:n], errors[:n], strict=True)
        ],
        "layers": [
            {**asdict(layer["shape"]), "gate": layer["gate"], "tiles": asdict(layer["tiles"]), "kernels": kernels}
            | {"checked_in": check["shape"].dtype, "largest_error": error}
            for layer, check, kernels, error in zip(tiled, checked, compiled[n:], errors[n:], strict=True)
        ],
    }


def _checked_as(shape: ExpertShape, device: str) -> ExpertShape:
    """The interpreter is slow, and its bfloat16 products are wrong."""
    if device == "cuda":
        return shape
    return replace(shape.small(), dtype="float16" if shape.dtype == "bfloat16" else shape.dtype)


def _each_once(calls: list[Call], **variables: str) -> list[Any]:
    distinct = [call for place, call in enumerate(calls) if call not in calls[:place]]
    results = in_a_process(distinct, **variables)
    return [results[distinct.index(call)] for call in calls]


def _tune(shapes: Iterable[ExpertShape], is_kept: Callable[[Path], bool]) -> None:
    files = {shape: file for shape in shapes if (file := choice_file(shape)) and not is_kept(file)}
    calls = [("build.fastest", {"shape": shape, "load": load, "device": "cuda"}) for shape in files for load in LOADS]
    # The candidates that lose stay out of the cache.
    with tempfile.TemporaryDirectory() as scratch:
        best = iter(in_a_process(calls, **{CACHE_VARIABLE: "", "TRITON_CACHE_DIR": scratch}))
    for file in files.values():
        write_json(file, {"format_version": FORMAT} | {load: next(best) for load in LOADS})
