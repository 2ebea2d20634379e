"""A request's score: the highest that the latch compares with a threshold."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from upsafe.dials.safestart.gate import Gate, LatchRule, token_scores
from upsafe.model.answer_marks import ANSWER_STARTS, TURN_STARTS, AnswerMarks
from upsafe.model.chat import pad
from upsafe.model.layer import mlp_input, mlp_inputs


def smoothed(scores: Tensor, smoothing: float) -> Tensor:
    """The running average along the last axis, from 0. It has a gradient, and takes log₂(tokens) steps."""
    average, reach = (1 - smoothing) * scores, 1
    while reach < scores.shape[-1]:
        average = average + smoothing**reach * torch.nn.functional.pad(average, (reach, 0))[..., :-reach]
        reach *= 2
    return average


def prompt_scores(
    model: Any,
    gate: Gate,
    marks: AnswerMarks,
    smoothing: float,
    prompts: Sequence[Sequence[int]],
    reads_prompt: bool = True,
) -> list[float]:
    """The score at the last prompt token. It runs the base `model` once, and only up to the gate's layer."""
    hidden = mlp_input(model, gate.layer, pad(prompts, "right", model.device)[0])
    rows = zip(token_scores(hidden, hidden.new_zeros(()), gate).cpu(), prompts, strict=True)
    return [_peak(row[: len(prompt)], prompt, marks, smoothing, reads_prompt) for row, prompt in rows]


def response_scores(
    model: Any,
    gate: Gate,
    marks: AnswerMarks,
    rule: LatchRule,
    prompts: Sequence[Sequence[int]],
    generate: Callable[[], Sequence[int]],
) -> list[float]:
    """The score at the end of each answer. `generate` has the base `model` answer, and returns the answers' lengths."""
    # The first forward pass reads the prompts, and each later one a token of the answers.
    with mlp_inputs(model, gate.layer, lambda h: token_scores(h, h.new_tensor(len(passes)), gate)) as passes:
        lengths = generate()
    width, scores = passes[0].shape[1], torch.cat(passes, dim=1).cpu()
    # An answer's last token chooses no other, so the gate never reads it.
    return [
        _peak(row[width - len(prompt) : width + length - 1], prompt, marks, rule.smoothing, rule.reads_prompt)
        for row, prompt, length in zip(scores, prompts, lengths, strict=True)
    ]


def counted_turns(boundaries: Sequence[int], follow_up: Tensor) -> list[slice]:
    """The last turn that stands alone and all after it, given the gate's follow-up output for each token."""
    starts = [0]
    for at, boundary in enumerate(boundaries):
        if boundary & TURN_STARTS:
            starts.append(at)
        if boundary & ANSWER_STARTS and follow_up[at] <= 0:
            starts = starts[-1:]
    return [slice(start, end) for start, end in pairwise([*starts, None])]


def _peak(scores: Tensor, prompt: Sequence[int], marks: AnswerMarks, smoothing: float, reads_prompt: bool) -> float:
    return counted_averages(scores, prompt, marks, smoothing, reads_prompt).max().item()


def counted_averages(
    scores: Tensor, prompt: Sequence[int], marks: AnswerMarks, smoothing: float, reads_prompt: bool
) -> Tensor:
    """Those that the peak is taken over. `scores` are the `token_scores` of the prompt, and of any tokens after it."""
    raw, follow_up = scores.unbind(-1)
    turns = counted_turns(marks.boundaries(prompt), follow_up)
    averages = torch.cat([smoothed(raw[turn], smoothing) for turn in turns])
    return averages[0 if reads_prompt else len(prompt) - 1 - turns[0].start :]
