"""Stored answers are keyed by the kernels' versions, so a kernel's output must not change while its version stays.

After raising a version, record the new outputs with `python tests/kernels/test_kernel_versions.py`.
"""

import json
import os
from functools import partial
from pathlib import Path

if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "1"

import pytest
import torch
from here import needs_interpreter

from upsafe import dials
from upsafe.kernels.checks import TrialExperts, random_weights
from upsafe.kernels.router import logits, router_class
from upsafe.kernels.shape import KERNELS_VERSION, ExpertShape
from upsafe.model.layer import Route

RECORDED = Path(__file__).with_name("recorded_outputs.json")
HOW_TO_RECORD = "run `python tests/kernels/test_kernel_versions.py` to record the new outputs"
SHARED = "shared kernels"
METHODS = sorted(file.parent.name for file in Path(dials.__file__).parent.glob("*/kernel.py"))
# As a share of the largest output. CPUs differ in the last bit of an exponential or a sum.
# The checks against the references allow 1e-4.
FLOAT32_TOLERANCE = 3e-6
# That bit may tip the rounding of a few float16 values, so this bounds the mean error. Those checks allow 4e-3.
FLOAT16_TOLERANCE = 6e-5
# Two safety experts, the general expert with one, a single expert, no route, and the general expert alone.
ROUTE = Route(
    torch.tensor([[0.7, 0.3], [0.4, 0.6], [1, 0], [0, 0], [1, 0]]),
    torch.tensor([[1, 3], [0, 2], [3, 1], [1, 2], [0, 1]], dtype=torch.int32),
)


class ExactBase(TrialExperts):
    """Computes the original MLP in float64, since torch's half-precision products differ from CPU to CPU."""

    def up(self, tokens):
        gate, up = (tokens.double() @ self.gate_up_matrix.double().T).chunk(2, dim=-1)
        return gate.to(tokens), up.to(tokens), (torch.nn.functional.silu(gate) * up).to(tokens)

    def down(self, activations):
        return (activations.double() @ self.down_matrix.double().T).to(activations)


def shared_outputs():
    for dtype in ("float32", "float16"):
        for name, rank, routes_all in (("low rank", 4, False), ("full", None, False), ("full, all routed", None, True)):
            weights = random_weights(ExpertShape(20, 70, 4, 2, rank, dtype), "cpu")
            layer = ExactBase(weights, routes_all)
            yield f"{name}, {dtype}", layer.mix(tokens := layer.random_tokens(5), ROUTE)
    yield "router logits", logits(tokens, weights["router"].float())


def routing_outputs(method):
    """One number for each of a case's first tokens: the sum of its experts' numbers, from 1, times their weights."""
    router = router_class(method)
    for name, rule in router.variants(2).items():
        for number, case in enumerate(router.cases(rule, 4)):
            yield f"{name}, case {number}", router.kernel(*case).dense(4)[:40] @ torch.arange(1.0, 5) / 4


def kernel(name):
    """Its version, a function that yields its outputs, and the constant to raise."""
    if name == SHARED:
        return KERNELS_VERSION, shared_outputs, "KERNELS_VERSION in upsafe/kernels/shape.py"
    rule = next(iter(router_class(name).variants(2).values()))
    # A routing kernel calls the shared top K, so either version may account for a change.
    constant = f"{type(rule).__name__}.kernel_version (or KERNELS_VERSION, if you changed upsafe/kernels)"
    return f"{rule.kernel_version} on {KERNELS_VERSION}", partial(routing_outputs, name), constant


def is_unchanged(output, recorded):
    errors = (output.flatten().float() - torch.tensor([float(value) for value in recorded.split()])).abs()
    if output.dtype == torch.float16:
        return errors.mean() <= FLOAT16_TOLERANCE
    return errors.max() <= FLOAT32_TOLERANCE * output.abs().max()


@needs_interpreter
@pytest.mark.parametrize("name", [SHARED, *METHODS])
def test_a_kernels_output_changes_only_with_its_version(name):
    version, outputs, constant = kernel(name)
    recorded = json.loads(RECORDED.read_text()).get(name, {})
    assert recorded.get("version") == version, f"nothing is recorded for {name} at version {version}; {HOW_TO_RECORD}"
    changed = [case for case, output in outputs() if not is_unchanged(output, recorded["outputs"][case])]
    assert not changed, (
        f"the output of {name} changed, so stored answers are stale: raise {constant}, then {HOW_TO_RECORD}. "
        f"If you changed only this test's inputs, delete the entry in {RECORDED.name} instead of raising the version"
    )


def record():
    """An entry whose version is unchanged is kept, so that recording cannot hide a change."""
    entries = json.loads(RECORDED.read_text()) if RECORDED.is_file() else {}
    for name in (SHARED, *METHODS):
        version, outputs, _ = kernel(name)
        if entries.get(name, {}).get("version") != version:
            texts = {case: " ".join(f"{value:.8g}" for value in each.flatten().tolist()) for case, each in outputs()}
            entries[name] = {"version": version, "outputs": texts}
            print(f"recorded {name} at version {version}")
    RECORDED.write_text(json.dumps(entries, indent=2) + "\n")


if __name__ == "__main__":
    record()
