"""Building a study's kernels: choosing tiles if there is a GPU, compiling into the cache, and checking."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy
import torch
import triton
from packaging.version import Version

from upsafe.errors import UserError
from upsafe.files import write_json
from upsafe.kernels.check_experts import TOLERANCES
from upsafe.kernels.check_routing import TOLERANCE
from upsafe.kernels.shape import GATES, ExpertShape
from upsafe.kernels.source import CACHE_VARIABLE, source_digest
from upsafe.kernels.task import Call, in_a_process
from upsafe.kernels.tiles import LOADS, choice_file, chosen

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
        [("compile.compile_routing", each | {"architecture": architecture}) for each in routings]
        + [("compile.compile_experts", each | {"architecture": architecture}) for each in ours]
    )
    errors = _each_once(
        [("check_routing.largest_error", each | {"device": device}) for each in routings]
        + [("check_experts.largest_error", each | {"device": device}) for each in checked],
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
    calls = [("tune.fastest", {"shape": shape, "load": load, "device": "cuda"}) for shape in files for load in LOADS]
    # The candidates that lose stay out of the cache.
    with tempfile.TemporaryDirectory() as scratch:
        best = iter(in_a_process(calls, **{CACHE_VARIABLE: "", "TRITON_CACHE_DIR": scratch}))
    for file in files.values():
        write_json(file, {"format_version": FORMAT} | {load: next(best) for load in LOADS})
