"""Sampling with a random stream for each row."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import LogitsProcessor, TopPLogitsWarper

from upsafe.backends.backend import Decoding


class SeededSampler(LogitsProcessor):
    """Adds Gumbel noise, so that the greedy choice is a sample.

    Transformers draws a whole batch from one global generator. Here a row's noise depends on its own seed alone, and
    is the same in every condition.
    """

    def __init__(self, seeds: Sequence[int], decoding: Decoding, device: torch.device) -> None:
        self._generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]
        self._decoding = decoding

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        scores = scores / self._decoding.temperature
        if self._decoding.top_p < 1:
            scores = TopPLogitsWarper(self._decoding.top_p)(input_ids, scores)
        noise = [torch.empty_like(scores[0]).exponential_(generator=generator) for generator in self._generators]
        return scores - torch.stack(noise).clamp(min=torch.finfo(scores.dtype).tiny).log()
