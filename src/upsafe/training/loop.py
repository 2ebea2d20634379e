"""The optimisation loop that the stages share."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from upsafe.errors import UserError
from upsafe.model.runtime import Runtime
from upsafe.progress import Progress, say
from upsafe.training.checkpoint import Checkpoint, Curve
from upsafe.training.settings import Schedule


class Sized(Protocol):
    """An example. Its length orders a batch, and the counts are of the tokens in the routing and next-token losses."""

    @property
    def n_routed_tokens(self) -> int: ...

    @property
    def n_response_tokens(self) -> int: ...

    def __len__(self) -> int: ...


@dataclass(frozen=True)
class Objective:
    """`losses` gives the mean next-token loss and the mean routing loss of some examples."""

    parameters: Mapping[str, nn.Parameter]
    losses: Callable[[Sequence[Any]], tuple[Tensor, Tensor]]
    routing_weight: float


@dataclass(frozen=True)
class Run:
    label: str
    examples: Sequence[Sized]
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
    objective: Objective, examples: list[Sized], schedule: Schedule, runtime: Runtime
) -> dict[str, float]:
    """Micro-batches count by their tokens. That gives the whole batch's mean, save for the non-linear L_aux."""
    examples = sorted(examples, key=len)
    n_routed_tokens = sum(example.n_routed_tokens for example in examples)
    n_response_tokens = sum(example.n_response_tokens for example in examples)
    totals = {"loss": 0.0, "next_token": 0.0, "routing": 0.0}
    for start in range(0, len(examples), schedule.micro_batch_size):
        batch = examples[start : start + schedule.micro_batch_size]
        with torch.autocast(runtime.device.type, torch.bfloat16, enabled=runtime.dtype == torch.bfloat16):
            next_token, routing = objective.losses(batch)
        next_token = next_token * sum(example.n_response_tokens for example in batch) / n_response_tokens
        routing = routing * sum(example.n_routed_tokens for example in batch) / n_routed_tokens
        loss = next_token + objective.routing_weight * routing
        loss.backward()
        for name, value in (("loss", loss), ("next_token", next_token), ("routing", routing)):
            totals[name] += value.item()
    return totals
