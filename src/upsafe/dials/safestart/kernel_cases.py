"""Made-up gates and steps, on which a build checks SafeStart's kernels against the reference."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from upsafe.dials.safestart.gate import FRESH_STATE, PEAK, START, TURN_PEAK, WATCH, Gate, Tokens
from upsafe.dials.safestart.routing import THRESHOLDS, SafeStartRouting
from upsafe.kernels.router import random_logits_and_tau
from upsafe.model.answer_marks import ANSWER_STARTS, TURN_STARTS

_HIDDEN, _UNITS, _PROMPTS = 48, 64, 19


def random_gate(hidden: int) -> dict[str, Tensor]:
    """With the watch off. It touches about the share τ of requests that are one standard normal token."""
    half = torch.randn(_UNITS // 2, hidden, generator=torch.Generator().manual_seed(2**31)) / hidden**0.5
    # Each pair of units is linear, so the smoothed score of a first token is standard normal.
    output = torch.full((3, len(half)), len(half) ** -0.5 / (1 - SafeStartRouting().smoothing))
    gate = Gate(0, torch.cat([half, -half]), torch.zeros(_UNITS), torch.cat([output, -output], dim=1))
    start = torch.special.ndtri(torch.linspace(1, 0, 101))
    return gate.weights() | {THRESHOLDS: torch.stack([start, torch.full_like(start, torch.inf)], dim=1)}


def routing_cases(routing: SafeStartRouting, n_experts: int) -> Iterator[tuple[Any, ...]]:
    """With the watch on and off, and with a linear gate's rule. The sizes lie around a tile's and a block's."""
    linear = replace(routing, smoothing=0.0, reads_prompt=False, window=4)
    for n_tokens, variant, has_watch in (
        (300, routing, True),
        (1, routing, True),
        (90, routing, False),
        (150, linear, True),
    ):
        generator = torch.Generator().manual_seed(n_tokens)
        # Small whole numbers make every product exact, so that there are ties: between experts, and with a threshold.
        units = _UNITS if variant is routing else 4
        shapes = (n_tokens, _HIDDEN), (n_experts, _HIDDEN), (units, _HIDDEN), (units,), (3, units)
        hidden, router, *gate = (torch.randint(-1, 2, shape, generator=generator).float() for shape in shapes)
        # The last unit alone marks follow-ups, as in a trained gate. So about half of the turns are.
        gate[-1][2] = torch.arange(units) == units - 1
        thresholds = (4 * torch.randn(_PROMPTS + 2, 2, generator=generator) + 3).sort(0, descending=True).values
        if variant is linear:
            thresholds = thresholds.round()
        thresholds[0], thresholds[-1, START] = torch.inf, -torch.inf
        if not has_watch:
            thresholds[:, WATCH] = torch.inf
        yield hidden, router, thresholds, *gate, *random_step(n_tokens, generator), variant


def random_step(n_tokens: int, generator: torch.Generator) -> Tokens:
    """Pieces of many requests, each cut somewhere in its prompt or its answer."""
    begins = torch.rand(n_tokens, generator=generator) < 0.2
    begins[0] = True
    request, first = begins.cumsum(0) - 1, begins.nonzero()[:, 0]
    offsets = (torch.randint(-5, 5, (len(first),), generator=generator) - first)[request] + torch.arange(n_tokens)
    tau = random_logits_and_tau(len(first), 1)[1]
    # On the edge between two rows of the thresholds.
    tau[4::5] = (tau[4::5] * (_PROMPTS + 1)).round() / (_PROMPTS + 1)
    carry = 4 * torch.randn(n_tokens, len(FRESH_STATE), generator=generator)
    # High enough to decide the few requests in which it is read.
    carry[:, TURN_PEAK] += 8
    carry[:, PEAK] = torch.where(offsets > 0, torch.where(carry[:, PEAK] > 3, torch.inf, -torch.inf), carry[:, PEAK])
    carry[(offsets <= 0) & (request % 3 == 0)] = torch.tensor(FRESH_STATE)
    kinds = torch.tensor([0, 0, 0, TURN_STARTS, ANSWER_STARTS, ANSWER_STARTS, TURN_STARTS | ANSWER_STARTS])
    boundaries = kinds[torch.randint(len(kinds), (n_tokens,), generator=generator)] * (offsets <= 0)
    return Tokens(offsets, tau[request], begins, carry, boundaries.to(torch.int8))
