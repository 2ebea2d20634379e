"""Measuring trained routers on held-out prompts."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from upsafe.model.chat import pad
from upsafe.model.layer import Upcycling
from upsafe.training.passes import TrainingPolicy
from upsafe.dials.upsafe.routing import TemperaturePolicy
from upsafe.dials.upsafe.routing import TemperatureRule, bias_scale_for
from upsafe.training.examples import within_tokens

_PROMPTS_PER_PASS = 16

_TOKENS_PER_PASS = 16 * 1024

# Not all of them, or one outlier would squeeze the dial's useful range into its middle.
AUTO_REACH = 0.95


@torch.no_grad()
def automatic_bias_scale(
    model: Any, upcycling: Upcycling, sequences: Sequence[list[int]], rule: TemperatureRule
) -> float:
    logits = []
    for ids, is_token in _batches(model, sequences):
        with upcycling.routed(policy := TrainingPolicy(rule.top_k)):
            model.model(input_ids=ids, attention_mask=is_token, use_cache=False)
        logits += [layer[is_token] for layer in policy.logits]
    return bias_scale_for(torch.cat(logits), rule.gate, AUTO_REACH)


@torch.no_grad()
def mean_safety_shares(
    model: Any, upcycling: Upcycling, prompts: Sequence[list[int]], rule: TemperatureRule, tau: float
) -> dict[int, float]:
    """By layer, the safety experts' mean weight at the last prompt token, which decides how the answer opens."""
    totals = {layer.index: 0.0 for layer in upcycling.layers}
    for ids, is_token in _batches(model, prompts):
        with upcycling.routed(policy := TemperaturePolicy(rule, torch.full((len(ids),), tau, device=model.device))):
            model.model(input_ids=ids, attention_mask=is_token, use_cache=False)
        for layer, (shares,) in policy.shares.items():
            totals[layer] += shares.sum().item()
    return {layer: total / len(prompts) for layer, total in totals.items()}


def _batches(model: Any, sequences: Sequence[list[int]]) -> Iterator[tuple[Tensor, Tensor]]:
    # Rotary positions are relative, so padding on the left needs only its mask.
    by_length = sorted(sequences, key=len)
    for start in range(0, len(by_length), _PROMPTS_PER_PASS):
        for rows in within_tokens(by_length[start : start + _PROMPTS_PER_PASS], _TOKENS_PER_PASS):
            yield pad(rows, "left", model.device)
