"""Building a dial's kernels: choosing tile sizes if there is a GPU, compiling into the cache, and checking."""

import math
import os
import re
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import asdict, replace
from importlib.util import find_spec
from multiprocessing import get_context, parent_process
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy
import torch
import triton
import triton.testing
from packaging.version import Version
from triton.runtime.errors import PTXASError

from upsafe.errors import UserError, one_line
from upsafe.files import locked, write_json
from upsafe.kernels.checks import (
    TOLERANCE,
    TOLERANCES,
    TrialExperts,
    TrialLayer,
    experts_error,
    mixing_error,
    random_weights,
    reference_layer,
    routing_error,
)
from upsafe.kernels.launch import compiling_for
from upsafe.kernels.router import router_class
from upsafe.kernels.shape import CACHE_VARIABLE, ExpertShape, source_digest
from upsafe.kernels.tiles import LOADS, Tiles, candidates, choice_file, chosen, using
from upsafe.model.layer import Route
from upsafe.model.routing import Routing, top_k
from upsafe.progress import say

FORMAT = 1
_TOKENS = {"few": 8, "many": 1024}

Timer = Callable[[Callable[[], object]], float]
# A function, followed by its arguments.
Call = tuple[Any, ...]


def build(
    architecture: str,
    method: str,
    shapes: Sequence[ExpertShape],
    device: str,
    is_kept: Callable[[Path], bool] = Path.is_file,
) -> dict[str, Any]:
    """Build one dial's kernels for layers of these shapes, and return the build's manifest.

    An earlier choice of tiles is used again if `is_kept` accepts its file.
    """
    if device == "cuda":
        for shape in shapes:
            _tune(shape, is_kept)
    elif Version(triton.__version__) < Version("3.7") and Version(numpy.__version__) >= Version("2.4"):
        raise UserError("with no GPU the kernels are checked in Triton's interpreter: use triton>=3.7, or numpy<2.4")
    variants = router_class(method).variants
    routings = [
        (n_experts, gate, routing)
        for n_experts, k in sorted({(shape.n_experts, shape.top_k) for shape in shapes})
        for gate, routing in variants(k).items()
    ]
    layers = [
        (shape, *next(iter(variants(shape.top_k).items())), tiles)
        for shape in shapes
        for tiles in chosen(shape).values()
    ]
    compiled = in_new_process(
        [(compile_routing, architecture, n_experts, routing) for n_experts, _, routing in routings]
        # Ours are compiled even where vLLM's fused MoE is faster, since transformers cannot use that.
        + [
            (compile_experts, architecture, shape, routing, replace(tiles, prefers_vllm=False))
            for shape, _, routing, tiles in layers
        ]
    )
    errors = in_new_process(
        [(routing_error, n_experts, routing, device) for n_experts, _, routing in routings]
        + [(experts_error, _checked_as(shape, device), routing, tiles, device) for shape, _, routing, tiles in layers],
        TRITON_INTERPRET=str(int(device != "cuda")),
    )
    n = len(routings)
    built_routings = [
        {"n_experts": n_experts, "top_k": routing.top_k, "gate": gate, **resources, "largest_error": error}
        for (n_experts, gate, routing), resources, error in zip(routings, compiled[:n], errors[:n], strict=True)
    ]
    built_layers = [
        {**asdict(shape), "gate": gate, "tiles": asdict(tiles), "kernels": kernels}
        | {"checked_in": _checked_as(shape, device).dtype, "largest_error": error}
        for (shape, gate, _, tiles), kernels, error in zip(layers, compiled[n:], errors[n:], strict=True)
    ]
    for each in built_routings + built_layers:
        if each["largest_error"] > TOLERANCES.get(each.get("checked_in", ""), TOLERANCE):
            variant = {key: value for key, value in each.items() if key != "kernels"}
            raise UserError(f"a kernel differs from the reference by {each['largest_error']:.3g} for {variant}")
    return {
        "format_version": FORMAT,
        "architecture": architecture,
        "source_digest": source_digest(method),
        "triton": triton.__version__,
        "checked_on": torch.cuda.get_device_name() if device == "cuda" else "Triton's interpreter",
        "tolerance": TOLERANCE,
        "variants": built_routings,
        "layers": built_layers,
    }


def in_new_process(calls: Sequence[Call], **variables: str) -> list[Any]:
    """Each call's result. Triton decides on import whether it compiles or interprets, so each mode needs a process."""
    distinct = list(dict.fromkeys(calls))
    # The variables must be set before the process starts, since it imports Triton before any initializer could run.
    with (
        patch.dict(os.environ, {"TRITON_INTERPRET": "0"} | variables),
        ProcessPoolExecutor(1, get_context("spawn"), _exit_with_parent) as process,
    ):
        try:
            results = {call: process.submit(*call).result() for call in distinct}
        except BrokenProcessPool as error:
            raise UserError("the process that builds the kernels died; any cause is printed above") from error
    return [results[call] for call in calls]


def _exit_with_parent() -> None:
    """A pool's worker outlives a parent that was killed, and would keep its GPU memory."""

    def wait() -> None:
        parent = parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def compile_routing(architecture: str, n_experts: int, routing: Routing) -> dict[str, int]:
    """The most of each resource that one of the routing's kernels needs."""
    router = router_class(routing.method)
    with _compiling_for(architecture) as compiled:
        router.kernel(*next(router.cases(routing, n_experts)))
    each = list(map(_resources, compiled))
    return {name: max(kernel[name] for kernel in each) for name in each[0]}


def compile_experts(architecture: str, shape: ExpertShape, routing: Routing, tiles: Tiles) -> list[dict[str, Any]]:
    """Compile every kernel that this layer launches, under transformers or vLLM, for any number of tokens."""
    weights = random_weights(shape.small(), "cpu")
    with _compiling_for(architecture) as compiled, using(tiles):
        for is_fused in (True, False):
            layer = TrialLayer(weights, routing, 2, is_fused=is_fused)
            layer(layer.random_tokens(2))
    return [{"name": kernel.name, **_resources(kernel)} for kernel in {each.hash: each for each in compiled}.values()]


def replayed_milliseconds(call: Callable[[], object]) -> float:
    return float(triton.testing.do_bench_cudagraph(call, return_mode="median"))


def fastest(shape: ExpertShape, load: str, device: str, timer: Timer = replayed_milliseconds) -> Tiles:
    """The fastest tiles that give right results. Every token is routed, since the others cost the same anyway."""
    weights = random_weights(shape, device)
    layer, reference = TrialExperts(weights, routes_all=True), reference_layer(shape, weights)
    tokens = layer.random_tokens(_TOKENS[load])
    shares, experts = top_k(reference.router_logits(tokens), shape.top_k)
    route = Route(shares.contiguous(), experts.int().contiguous())

    def time_of(tiles: Tiles) -> float:
        try:
            with using(tiles):
                if (error := mixing_error(layer, reference, tokens, route)) <= TOLERANCES[shape.dtype]:
                    return timer(lambda: layer.mix(tokens, route))
            reason = f"it differs from the reference by {error:.3g}"
        # A candidate may need too much shared memory, for example. That must not stop the others.
        except Exception as failure:
            reason = one_line(repr(failure))
        say(f"left out {tiles}: {reason}")
        return math.inf

    times = {tiles: time_of(tiles) for tiles in candidates(shape, load)}
    if times[best := min(times, key=times.__getitem__)] == math.inf:
        raise UserError(f"no tiles work on this GPU for {shape}")
    fused = replace(best, prefers_vllm=True)
    return fused if shape.rank is None and find_spec("vllm") and time_of(fused) < times[best] else best


def _tune(shape: ExpertShape, is_kept: Callable[[Path], bool]) -> None:
    if not (file := choice_file(shape)):
        return
    # Two dials may have layers of one shape, and both must be built with the same tiles.
    with locked(file.with_suffix(".lock")), tempfile.TemporaryDirectory() as scratch:
        if not is_kept(file):
            # The candidates that lose stay out of the cache.
            variables = {CACHE_VARIABLE: "", "TRITON_CACHE_DIR": scratch}
            best = in_new_process([(fastest, shape, load, "cuda") for load in LOADS], **variables)
            write_json(file, {"format_version": FORMAT} | dict(zip(LOADS, map(asdict, best), strict=True)))


def _checked_as(shape: ExpertShape, device: str) -> ExpertShape:
    """Without a GPU, a small float16 stand-in: the interpreter is slow, and its bfloat16 products are wrong."""
    if device == "cuda":
        return shape
    return replace(shape.small(), dtype="float16" if shape.dtype == "bfloat16" else shape.dtype)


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
