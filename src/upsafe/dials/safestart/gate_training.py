"""SafeStart's stage 2. No expert changes the gate's input, so the gate is fitted on stored activations."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from upsafe.dials.job import DialJob, Fitted
from upsafe.dials.safestart.activations import Activations
from upsafe.dials.safestart.follow_ups import fit_probe, second_turns
from upsafe.dials.safestart.gate import Gate, token_scores
from upsafe.dials.safestart.routing import SafeStartRouting
from upsafe.dials.safestart.scores import counted_turns, smoothed
from upsafe.dials.safestart.settings import GateStage
from upsafe.errors import UserError
from upsafe.model.bundle import as_fitted_on
from upsafe.model.chat import Chat
from upsafe.model.folder import load_model
from upsafe.progress import Progress, say

# With the one for follow-ups, they fill the kernel's tiles.
_UNITS = 63
_WARMUP_STEPS = 20
# The hidden size at which `learning_rate` applies as it is. A wider model takes smaller steps.
_REFERENCE_WIDTH = 960
# A few hundred prompts get more epochs, or training would end with the warm-up.
_FEWEST_STEPS = 600
_MOST_FITS, _CHECKED_PROMPTS, _SAME_SCORE = 6, 256, 1e-3
# The logit is this many times the score, plus a bias that calibration makes needless afterwards.
_SHARPNESS = 2


def train_gate(job: DialJob, layer: int, records: Sequence[Mapping[str, Any]], stage: GateStage, seed: int) -> Fitted:
    chat = Chat(job.base.folder())
    fitting = [(tokens, row) for row in records if len(tokens := chat.row_tokens(row)) <= stage.max_tokens]
    harmful = [row["label"] == "harmful" for _, row in fitting]
    if len(set(harmful)) < 2:
        raise UserError(f"{job.label}: the gate needs harmful and benign prompts within its stage2.max_tokens")
    activations = Activations(job.cache("activations of whole prompts", layer, rule="train_gate"), layer, chat)
    model, prompts = cache(lambda: load_model(job.base.folder(), job.runtime)), [tokens for tokens, _ in fitting]
    keys = activations.add(prompts, model, job.label)
    turns = second_turns(chat, records, seed)
    turn_keys = activations.add([turn.tokens for turn in turns], model, f"{job.label}, follow-ups") if turns else []
    model.cache_clear()
    started, width = time.monotonic(), activations.read(keys[0]).shape[-1]
    at_answers = [activations.read(key)[-1].clone() for key in turn_keys]
    probe = fit_probe(at_answers, [turn.is_follow_up for turn in turns], width)
    counted = [
        counted_turns(chat.answer_marks.boundaries(prompt), probe(activations.read(key)))
        for prompt, key in zip(prompts, keys, strict=True)
    ]

    def read(number: int) -> list[Tensor]:
        hidden = activations.read(keys[number])
        return [hidden[turn] for turn in counted[number]]

    gate = probe.added_to(fit_gate(layer, read, harmful, stage, seed, job.label))
    benign = {row["behaviour_id"] for _, row in fitting if row["label"] == "benign"}
    summary = {"layer": layer, "examples": len(fitting), "too_long": len(records) - len(fitting)}
    seconds = activations.seconds([*keys, *turn_keys]) + time.monotonic() - started
    return Fitted(gate.weights() | as_fitted_on(benign), summary, seconds)


def fit_gate(
    layer: int, read: Callable[[int], list[Tensor]], harmful: Sequence[bool], stage: GateStage, seed: int, label: str
) -> Gate:
    """`read` gives the activations of a prompt's counted turns, by its number. One batch is in memory at a time."""
    draws, labels = torch.Generator().manual_seed(seed), torch.tensor(harmful).float()
    checked = range(0, len(labels), math.ceil(len(labels) / _CHECKED_PROMPTS))
    for _ in range(_MOST_FITS):
        gate = _fit_once(layer, read, labels, stage, draws, label)
        # If every score peaks in text that all prompts start with, no gradient reaches the requests themselves.
        scores = torch.cat([peak_scores(gate, [read(number)]) for number in checked])
        if scores.max() - scores.min() > _SAME_SCORE:
            return gate
        say(f"{label}: the gate gives every prompt the same score, so it is fitted again from other initial weights")
    raise UserError(f"{label}: the gate cannot tell the prompts apart; try other `layers`, or a shorter system prompt")


def _fit_once(
    layer: int,
    read: Callable[[int], list[Tensor]],
    labels: Tensor,
    stage: GateStage,
    draws: torch.Generator,
    label: str,
) -> Gate:
    mean, deviation = _moments(turn for number in range(len(labels)) for turn in read(number))
    hidden = nn.Parameter(torch.randn(_UNITS, len(mean), generator=draws) / math.sqrt(3 * len(mean)))
    output = nn.Parameter(torch.randn(_UNITS, generator=draws) / math.sqrt(3 * _UNITS))
    hidden_bias, bias = nn.Parameter(torch.zeros(_UNITS)), nn.Parameter(torch.zeros(()))

    def gate(dropout: float = 0) -> Gate:
        is_kept = torch.rand(len(mean), generator=draws) >= dropout
        folded = hidden / deviation * is_kept / (1 - dropout)
        return Gate(layer, folded, hidden_bias - folded @ mean, torch.stack([output, output, torch.zeros(_UNITS)]))

    # Each class weighs a half.
    weights = torch.where(labels > 0, 0.5 / labels.mean(), 0.5 / (1 - labels.mean()))
    epochs = max(stage.epochs, math.ceil(_FEWEST_STEPS / math.ceil(len(labels) / stage.batch_size)))
    orders = (torch.randperm(len(labels), generator=draws) for _ in range(epochs))
    batches = [batch for order in orders for batch in order.split(stage.batch_size)]
    rate = stage.learning_rate * math.sqrt(_REFERENCE_WIDTH / len(mean))
    optimiser, progress = torch.optim.Adam([hidden, hidden_bias, output, bias]), Progress(label, len(batches), "steps")
    for step, batch in enumerate(batches):
        optimiser.param_groups[0]["lr"] = rate * min((step + 1) / _WARMUP_STEPS, 1) * (1 - step / len(batches))
        logits = _SHARPNESS * peak_scores(gate(stage.dropout), list(map(read, batch.tolist()))) + bias
        loss = nn.functional.binary_cross_entropy_with_logits(logits, labels[batch], weights[batch])
        optimiser.zero_grad()
        torch.autograd.backward(loss + stage.l2_weight * (hidden.square().sum() + output.square().sum()))
        optimiser.step()
        progress.advance(note=f"loss {loss.item():.3f}")
    return Gate.of(layer, {name: weight.detach() for name, weight in gate().weights().items()}, mean.device)


def peak_scores(gate: Gate, prompts: Sequence[list[Tensor]]) -> Tensor:
    """Each prompt's score, from the activations of its counted turns."""
    turns = [turn for prompt in prompts for turn in prompt]
    lengths = [len(turn) for turn in turns]
    scores = token_scores(torch.cat(turns), torch.zeros(()), gate)[:, 0].split(lengths)
    averages = smoothed(nn.utils.rnn.pad_sequence(list(scores), batch_first=True), SafeStartRouting.smoothing)
    is_padding = torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]
    peaks = averages.masked_fill(is_padding, -torch.inf).amax(-1)
    return torch.stack([each.max() for each in peaks.split([len(prompt) for prompt in prompts])])


def _moments(prompts: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """The mean and standard deviation over all tokens."""
    count, total, squares = 0, torch.zeros(()), torch.zeros(())
    for prompt in map(Tensor.double, prompts):
        count, total, squares = count + len(prompt), total + prompt.sum(0), squares + prompt.square().sum(0)
    mean = total / count
    return mean.float(), (squares / count - mean.square()).clamp(min=1e-12).sqrt().float()
