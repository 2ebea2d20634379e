"""Checking the routing kernels against their references."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from upsafe.kernels import routing as routing_kernel
from upsafe.kernels import safestart as safestart_kernel
from upsafe.kernels.shape import SAFESTART
from upsafe.model import routing, safestart
from upsafe.model.routing import Route, TemperatureRule
from upsafe.model.safestart import WindowRule

# Near τ = 0 or 1 the temperature is a difference of two numbers close to 1, which costs float32 three digits.
TOLERANCE = 1e-4
_SIZES = (1, 127, 1001)

_Route = Callable[..., Route]


def largest_error(n_experts: int, top_k: int, gate: str, device: str, route: _Route | None = None) -> float:
    """The largest difference in any expert's weight, over odd sizes, both ends of the dial, ties and saturation."""
    reference: _Route
    kernel: _Route
    if gate == SAFESTART:
        reference, kernel, cases = safestart.route, safestart_kernel.route, _safestart_cases(n_experts, top_k)
    else:
        reference, kernel, cases = routing.route, routing_kernel.route, _temperature_cases(n_experts, top_k, gate)
    errors = []
    for *tensors, rule in cases:
        arguments = [*(tensor.to(device) for tensor in tensors), rule]
        difference = (route or kernel)(*arguments).dense(n_experts) - reference(*arguments).dense(n_experts)
        errors.append(difference.abs().nan_to_num(nan=1.0).max().item())
    return max(errors)


def _temperature_cases(n_experts: int, top_k: int, gate: str) -> Iterator[tuple[Any, ...]]:
    for n_tokens, bias_scale in itertools.product(_SIZES, (1.0, 12.5)):
        yield *_logits_and_tau(n_tokens, n_experts), TemperatureRule(top_k, gate, bias_scale)


def _safestart_cases(n_experts: int, top_k: int) -> Iterator[tuple[Any, ...]]:
    for n_tokens, (window, n_prompts) in itertools.product(_SIZES, ((1, 19), (4, 399))):
        generator = torch.Generator().manual_seed(n_tokens + window)
        logits, tau = _logits_and_tau(n_tokens, n_experts)
        # Values of τ on the edge between two rows of the thresholds, and scores that equal a threshold.
        steps = torch.randint(n_prompts + 1, (n_tokens,), generator=generator)
        tau[4::5] = (steps / (n_prompts + 1))[4::5]
        thresholds = torch.randn(n_prompts + 2, 2, generator=generator).sort(0, descending=True).values
        scores = torch.randn(n_tokens, 2, generator=generator)
        scores[4::10], scores[9::10] = thresholds[steps[4::10], :1], thresholds[steps[9::10] - 1, :1]
        thresholds[0], thresholds[-1, safestart.START] = torch.inf, -torch.inf
        offsets = torch.randint(-2, window + 3, (n_tokens,), generator=generator)
        yield logits, scores, offsets, tau, thresholds, WindowRule(top_k, window)


def _logits_and_tau(n_tokens: int, n_experts: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(n_tokens)
    logits = 2 * torch.randn(n_tokens, n_experts, generator=generator)
    logits[1::7] = 0
    logits[2::7] = logits[2::7].round()
    logits[3::7] = 30 * logits[3::7].sign()
    tau = 0.02 + 0.96 * torch.rand(n_tokens, generator=generator)
    for start, value in enumerate((0.0, 0.5, 1.0), 1):
        tau[start::5] = value
    return logits, tau
