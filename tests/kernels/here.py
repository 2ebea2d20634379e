"""These tests run on a GPU if there is one, and else in Triton's interpreter.

They need only torch, triton, transformers, peft and pytest, so that they run on a bare GPU machine.
"""

import pytest
import torch

from upsafe.dials.safestart.routing import SafeStartRouting
from upsafe.dials.upsafe.routing import TemperatureRouting

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
needs_interpreter = pytest.mark.skipif(DEVICE == "cuda", reason="looks into Triton's interpreter")
# The interpreter's bfloat16 is wrong.
DTYPES = ["float32", "float16", pytest.param("bfloat16", marks=needs_gpu)]
GATES = ("equation", "released", "safestart")


def rule_of(gate, top_k=2):
    return SafeStartRouting(top_k) if gate == "safestart" else TemperatureRouting(top_k, gate)
