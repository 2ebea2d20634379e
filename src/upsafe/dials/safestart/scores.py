"""A request's score: the number that the latch compares with the threshold at the last prompt token."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from upsafe.dials.safestart.gate import Gate, token_scores
from upsafe.model.answer_marks import AnswerMarks
from upsafe.model.chat import pad
from upsafe.model.layer import mlp_input


def smoothed(scores: Tensor, smoothing: float) -> Tensor:
    """The running average along the last axis, from 0. It has a gradient, and takes log₂(tokens) steps."""
    average, reach = (1 - smoothing) * scores, 1
    while reach < scores.shape[-1]:
        average = average + smoothing**reach * torch.nn.functional.pad(average, (reach, 0))[..., :-reach]
        reach *= 2
    return average


def prompt_scores(
    model: Any, gate: Gate, marks: AnswerMarks, smoothing: float, prompts: Sequence[Sequence[int]]
) -> list[float]:
    """It runs the base `model` once, and only up to the gate's layer."""
    hidden = mlp_input(model, gate.layer, pad(prompts, "right", model.device)[0])
    scores = token_scores(hidden, hidden.new_zeros(()), gate)
    counted = (row[marks.since_last_answer(prompt) : len(prompt)] for row, prompt in zip(scores, prompts, strict=True))
    return [smoothed(row, smoothing).max().item() for row in counted]
