"""Checking the kernel against the reference. Run as a module, since Triton picks its interpreter at import."""

import itertools
import json
import sys

import torch
from torch import Tensor

from upsafe.kernels import routing as kernel
from upsafe.model import routing as reference
from upsafe.model.routing import RouteFunction, TemperatureRule

# Near τ = 0 or 1 the temperature is a difference of two numbers close to 1, which costs float32 three digits.
TOLERANCE = 1e-4


def largest_error(n_experts: int, top_k: int, gate: str, device: str, route: RouteFunction = kernel.route) -> float:
    """The largest difference in any expert's weight, over odd sizes, both ends of the dial, ties and saturation."""
    errors = []
    for n_tokens, bias_scale in itertools.product((1, 127, 1001), (1.0, 12.5)):
        logits, tau = (tensor.to(device) for tensor in _cases(n_tokens, n_experts))
        rule = TemperatureRule(top_k, gate, bias_scale)
        difference = route(logits, tau, rule).dense(n_experts) - reference.route(logits, tau, rule).dense(n_experts)
        errors.append(difference.abs().nan_to_num(nan=1.0).max().item())
    return max(errors)


def _cases(n_tokens: int, n_experts: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(n_tokens)
    logits = 2 * torch.randn(n_tokens, n_experts, generator=generator)
    logits[1::7] = 0
    logits[2::7] = logits[2::7].round()
    logits[3::7] = 30 * logits[3::7].sign()
    tau = 0.02 + 0.96 * torch.rand(n_tokens, generator=generator)
    for start, value in enumerate((0.0, 0.5, 1.0), 1):
        tau[start::5] = value
    return logits, tau


if __name__ == "__main__":
    _device, _variants = sys.argv[1], json.loads(sys.argv[2])
    print(json.dumps([largest_error(**variant, device=_device) for variant in _variants]))
