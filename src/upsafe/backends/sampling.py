"""Sampling with a random stream for each row."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import LogitsProcessor, TopPLogitsWarper

from upsafe.backends.backend import Decoding, Request
from upsafe.backends.responses import temperature_of


class SeededSampler(LogitsProcessor):
    """Adds Gumbel noise, so that the greedy choice is a sample.

    Transformers draws a whole batch from one global generator. Here a row's noise depends on its own seed alone, and
    is the same in every condition.
    """

    def __init__(self, requests: Sequence[Request], decoding: Decoding, device: torch.device) -> None:
        self._generators = [torch.Generator(device).manual_seed(request.seed) for request in requests]
        self._temperatures = [temperature_of(request, decoding) for request in requests]
        self._top_p = decoding.top_p

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        rows = zip(scores.split(1), self._temperatures, self._generators, strict=True)
        return torch.cat([self._sampled(input_ids, row / heat, draws) if heat else row for row, heat, draws in rows])

    def _sampled(self, input_ids: Any, scores: Any, generator: torch.Generator) -> Any:
        if self._top_p < 1:
            scores = TopPLogitsWarper(self._top_p)(input_ids, scores)
        noise = torch.empty_like(scores).exponential_(generator=generator)
        return scores - noise.clamp(min=torch.finfo(scores.dtype).tiny).log()
