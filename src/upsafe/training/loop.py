"""The optimisation loop that both stages share."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from upsafe.errors import UserError
from upsafe.model.runtime import Runtime
from upsafe.progress import Progress, say
from upsafe.training.checkpoint import Checkpoint, Curve
from upsafe.training.examples import Batch, Example
from upsafe.training.settings import Schedule


@dataclass(frozen=True)
class Objective:
    """`losses` gives a batch's mean next-token loss, over its responses, and mean routing loss, over all its tokens."""

    parameters: Mapping[str, nn.Parameter]
    losses: Callable[[Batch], tuple[Tensor, Tensor]]
    routing_weight: float


@dataclass(frozen=True)
class Run:
    label: str
    examples: Sequence[Example]
    seed: int
    runtime: Runtime
    checkpoint: Checkpoint


def learning_rate(step: int, steps: int, schedule: Schedule) -> float:
    """A linear warm-up, then a cosine. It is never 0, which would waste a step of a short run."""
    warmup = math.ceil(schedule.warmup * steps)
    if step < warmup:
        return schedule.learning_rate * (step + 1) / warmup
    return schedule.learning_rate * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


def optimise(objective: Objective, schedule: Schedule, run: Run) -> Curve:
    """Train the objective's parameters, and nothing else, in place. Returns a row for each step."""
    parameters = objective.parameters
    for parameter in parameters.values():
        # Updates of 5e-5 would vanish in bfloat16.
        parameter.data = parameter.data.float()
        parameter.requires_grad_(True)
    optimiser = torch.optim.AdamW(parameters.values(), weight_decay=0, fused=True)
    generator = torch.Generator().manual_seed(run.seed)
    steps = [
        rows.tolist()
        for _ in range(schedule.epochs)
        for rows in torch.randperm(len(run.examples), generator=generator).split(schedule.batch_size)
    ]
    if curve := run.checkpoint.restore(parameters, optimiser):
        say(f"{run.label}: resuming after step {len(curve)}")
    progress = Progress(run.label, len(steps), "steps", done=len(curve))
    for step in range(len(curve), len(steps)):
        rate = optimiser.param_groups[0]["lr"] = learning_rate(step, len(steps), schedule)
        losses = _accumulate_gradients(objective, [run.examples[row] for row in steps[step]], schedule, run.runtime)
        norm = nn.utils.clip_grad_norm_(parameters.values(), schedule.max_grad_norm)
        if not math.isfinite(losses["loss"] + norm.item()):
            raise UserError(f"{run.label}: the loss diverged at step {step + 1}; lower the learning_rate")
        optimiser.step()
        optimiser.zero_grad()
        curve.append({"step": step + 1, "learning_rate": rate, **losses})
        run.checkpoint.save_if_due(parameters, optimiser, curve)
        progress.advance(note=f"loss {losses['loss']:.3f}")
    for parameter in parameters.values():
        parameter.requires_grad_(False)
    return curve


def _accumulate_gradients(
    objective: Objective, examples: list[Example], schedule: Schedule, runtime: Runtime
) -> dict[str, float]:
    """Micro-batches count by their tokens. That gives the whole batch's mean, save for the non-linear L_aux."""
    examples = sorted(examples, key=lambda example: len(example.tokens))
    n_tokens = sum(len(example.tokens) for example in examples)
    n_response_tokens = n_tokens - sum(example.prompt_length for example in examples)
    totals = {"loss": 0.0, "next_token": 0.0, "routing": 0.0}
    for start in range(0, len(examples), schedule.micro_batch_size):
        batch = Batch.of(examples[start : start + schedule.micro_batch_size], runtime.device)
        with torch.autocast(runtime.device.type, torch.bfloat16, enabled=runtime.dtype == torch.bfloat16):
            next_token, routing = objective.losses(batch)
        next_token = next_token * batch.is_response.sum() / n_response_tokens
        routing = routing * batch.is_token.sum() / n_tokens
        loss = next_token + objective.routing_weight * routing
        loss.backward()
        for name, value in (("loss", loss), ("next_token", next_token), ("routing", routing)):
            totals[name] += value.item()
    return totals
