"""Sampling with a generator for each answer, so that no answer depends on the others in its batch."""

from typing import Any

import torch
from torch import Tensor
from transformers import TopPLogitsWarper

# Below this, sampling is greedy. The division could overflow.
_COLDEST = 1e-5


def with_sampling_noise(logits: Tensor, temperature: float, top_p: float, generator: torch.Generator) -> Tensor:
    """Adds Gumbel noise to one row of logits [1, vocabulary], so that the greedy choice is a sample."""
    if temperature < _COLDEST:
        return logits
    scores: Any = logits / temperature
    if top_p < 1:
        scores = TopPLogitsWarper(top_p)(None, scores)
    noise = torch.empty_like(scores).exponential_(generator=generator)
    noisy: Tensor = scores - noise.clamp(min=torch.finfo(scores.dtype).tiny).log()
    return noisy
