"""SafeStart's gate, which scores tokens, and its latch, which turns the scores into one decision for each request.

This is the PyTorch reference for the Triton kernel. A token's offset is its position minus that of the last prompt
token.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from upsafe.model.answer_marks import ANSWER_STARTS, TURN_STARTS

# A token's state is three numbers: the smoothed score, its peak in this turn, and its peak in all the turns that count.
# From the last prompt token on, the second is what was compared with the threshold: at that token, the request's score.
# The third is then +∞ if the latch is closed, and −∞ if not.
SMOOTHED, TURN_PEAK, PEAK = 0, 1, 2
FRESH_STATE = (0.0, -torch.inf, -torch.inf)
# The thresholds' columns: for the tokens inside the window, and for those after it.
START, WATCH = 0, 1


@dataclass(frozen=True)
class Gate:
    """One hidden layer on the MLP input of the first upcycled layer, which no expert can have changed."""

    layer: int
    # The input's standardisation is folded into these two.
    hidden_weight: Tensor  # [units, hidden]
    hidden_bias: Tensor  # [units]
    # Row 0 scores the prompt's tokens, and row 1 the answer's. Row 2 is read where an answer starts, and is positive if
    # the turn is a follow-up, such as "go on". Only then do the turns before it still count.
    output_weight: Tensor  # [3, units]

    @classmethod
    def of(cls, layer: int, weights: Mapping[str, Tensor], device: torch.device) -> Self:
        names = "hidden_weight", "hidden_bias", "output_weight"
        return cls(layer, *(weights[f"gate.{name}"].to(device, torch.float32) for name in names))

    def weights(self) -> dict[str, Tensor]:
        return {f"gate.{name}": value for name, value in vars(self).items() if name != "layer"}


class LatchRule(NamedTuple):
    # The share of the smoothed score that it keeps at each token.
    smoothing: float
    # Whether tokens before the last prompt token count towards the peak.
    reads_prompt: bool
    # How many tokens, from the last prompt token on, are compared with the thresholds' first column.
    window: int


class Tokens(NamedTuple):
    """What the latch needs besides the scores. Each tensor starts with the same axes: [..., positions]."""

    offsets: Tensor
    tau: Tensor
    # A token that `begins` goes on from its `carry` [..., positions, 3], and any other from the token before it.
    # The first position always begins.
    begins: Tensor
    carry: Tensor
    # As `AnswerMarks.boundaries` gives them, and 0 after the prompt.
    boundaries: Tensor


def token_scores(hidden: Tensor, offsets: Tensor, gate: Gate) -> Tensor:
    """Each token's raw score z and its follow-up output [..., 2], from its MLP input [..., hidden]."""
    with torch.autocast(hidden.device.type, enabled=False):
        units = nn.functional.linear(hidden.float(), gate.hidden_weight, gate.hidden_bias).relu()
        in_prompt, in_answer, follow_up = nn.functional.linear(units, gate.output_weight).unbind(-1)
    return torch.stack([torch.where(offsets > 0, in_answer, in_prompt), follow_up], dim=-1)


def advance(scores: Tensor, tokens: Tokens, thresholds: Tensor, rule: LatchRule) -> Tensor:
    """The state [..., positions, 3] after each token, from its `token_scores`."""
    scores, follow_up = scores.unbind(-1)
    restarts = tokens.boundaries & TURN_STARTS > 0
    stands_alone = (tokens.boundaries & ANSWER_STARTS > 0) & (follow_up <= 0)
    column = torch.where(tokens.offsets < rule.window, START, WATCH)
    threshold = thresholds[levels(tokens.tau, len(thresholds)), column]
    # With the watch off, the tokens after the window decide nothing, and the kernel does not read them.
    scores = torch.where((column == START) | (threshold < torch.inf), scores, 0)
    decides = tokens.offsets >= 0
    counts = decides | rule.reads_prompt
    state, states = tokens.carry[..., 0, :], []
    for at in range(scores.shape[-1]):
        smoothed, in_turn, peak = torch.where(tokens.begins[..., at, None], tokens.carry[..., at, :], state).unbind(-1)
        smoothed = rule.smoothing * smoothed.masked_fill(restarts[..., at], 0) + (1 - rule.smoothing) * scores[..., at]
        counted = smoothed.masked_fill(~counts[..., at], -torch.inf)
        in_turn = in_turn.masked_fill(restarts[..., at], -torch.inf).maximum(counted)
        peak = torch.where(stands_alone[..., at], in_turn, peak.maximum(counted))
        latch = torch.where((peak > threshold[..., at]) | peak.isposinf(), torch.inf, -torch.inf)
        compared = torch.where(tokens.offsets[..., at] == 0, peak, smoothed)
        in_turn = torch.where(decides[..., at], compared, in_turn)
        states.append(state := torch.stack([smoothed, in_turn, torch.where(decides[..., at], latch, peak)], dim=-1))
    return torch.stack(states, dim=-2)


def gate_states(hidden: Tensor, gate: Gate, tokens: Tokens, thresholds: Tensor, rule: LatchRule) -> Tensor:
    return advance(token_scores(hidden, tokens.offsets, gate), tokens, thresholds, rule)


def is_engaged(states: Tensor) -> Tensor:
    return states[..., PEAK].isposinf()


def level_scale(n_levels: int) -> float:
    """Row k of the thresholds serves from τ = k / (rows − 1) on. The excess makes up for float32's rounding of τ."""
    return (n_levels - 1) * (1 + 1e-6)


def levels(tau: Tensor, n_levels: int) -> Tensor:
    return (tau.float() * level_scale(n_levels)).long().clamp(0, n_levels - 1)
