"""A refusal direction (Arditi et al. 2024): harmful prompts' mean residual stream, less that of benign ones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from upsafe.model.chat import pad
from upsafe.model.layer import steer
from upsafe.training.examples import Batch, Example, within_tokens
from upsafe.training.losses import next_token_loss

_PASS_TOKENS = 1024


@torch.no_grad()
def mean_residuals(model: Any, prompts: Sequence[list[int]]) -> Tensor:
    """[layers, hidden], where the prompts' last token enters each layer."""
    sums = []
    for rows in within_tokens(sorted(prompts, key=len), _PASS_TOKENS):
        ids, _ = pad(rows, "right", model.device)
        entering = model.model(input_ids=ids, use_cache=False, output_hidden_states=True).hidden_states[:-1]
        last = list(range(len(rows))), [len(row) - 1 for row in rows]
        sums.append(torch.stack([hidden[last].float().sum(0) for hidden in entering]))
    return torch.stack(sums).sum(0).cpu() / len(prompts)


@torch.no_grad()
def loss_when_steered(model: Any, layer: int, shift: Tensor, refusals: Sequence[Example]) -> float:
    total = 0.0
    with steer(model, layer, shift):
        for rows in within_tokens(sorted(refusals, key=len), _PASS_TOKENS):
            batch = Batch.of(rows, model.device)
            hidden = model.model(input_ids=batch.ids, use_cache=False).last_hidden_state
            loss = next_token_loss(model.lm_head, hidden, batch.ids, batch.is_response)
            total += loss.item() * int(batch.is_response.sum())
    return total / sum(example.n_response_tokens for example in refusals)
