"""The optimisation loop that the stages share."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from upsafe.errors import UserError
from upsafe.progress import Progress, say
from upsafe.training.checkpoint import Checkpoint, Curve
from upsafe.training.optimiser import Optimiser
from upsafe.training.settings import Schedule
from upsafe.training.team import Team


class Sized(Protocol):
    """An example. Its length orders a batch, and the counts are of the tokens in the routing and next-token losses."""

    @property
    def n_routed_tokens(self) -> int: ...

    @property
    def n_response_tokens(self) -> int: ...

    def __len__(self) -> int: ...


class Losses(NamedTuple):
    """The means over the examples of one pass."""

    examples: Sequence[Sized]
    next_token: Tensor
    routing: Tensor


@dataclass(frozen=True)
class Objective:
    """`losses` takes a micro-batch through as many passes as it needs, each after the last one's backward pass."""

    parameters: Mapping[str, nn.Parameter]
    losses: Callable[[Sequence[Any]], Iterable[Losses]]
    routing_weight: float


@dataclass(frozen=True)
class Run:
    label: str
    examples: Sequence[Sized]
    seed: int
    team: Team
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
    optimiser = Optimiser(parameters, run.team)
    generator = torch.Generator().manual_seed(run.seed)
    steps = [
        rows.tolist()
        for _ in range(schedule.epochs)
        for rows in torch.randperm(len(run.examples), generator=generator).split(schedule.batch_size)
    ]
    if (curve := run.checkpoint.restore(optimiser)) and run.team.leads:
        say(f"{run.label}: resuming after step {len(curve)}")
    progress = Progress(run.label, len(steps), "steps", done=len(curve))
    for step in range(len(curve), len(steps)):
        losses = _accumulate_gradients(objective, [run.examples[row] for row in steps[step]], schedule, run.team)
        if not math.isfinite(losses["loss"] + optimiser.sum_and_clip_gradients(schedule.max_grad_norm)):
            raise UserError(f"{run.label}: the loss diverged at step {step + 1}; lower the learning_rate")
        optimiser.step(rate := learning_rate(step, len(steps), schedule))
        curve.append({"step": step + 1, "learning_rate": rate, **losses})
        if run.checkpoint.save_if_due(optimiser, curve, run.team) and run.team.leads:
            say(f"{run.label}: checkpoint after step {step + 1}")
        if run.team.leads:
            progress.advance(note=f"loss {losses['loss']:.3f}")
    for parameter in parameters.values():
        parameter.requires_grad_(False)
    return curve


def _accumulate_gradients(
    objective: Objective, examples: list[Sized], schedule: Schedule, team: Team
) -> dict[str, float]:
    """Passes count by their tokens. That gives the whole batch's mean, save for the non-linear L_aux.

    So the processes share out whole micro-batches, which are the same however many processes there are.
    """
    examples, size = sorted(examples, key=len), schedule.micro_batch_size
    n_routed_tokens = sum(example.n_routed_tokens for example in examples)
    n_response_tokens = sum(example.n_response_tokens for example in examples)
    totals = {"loss": 0.0, "next_token": 0.0, "routing": 0.0}
    for start in team.share(range(0, len(examples), size)):
        for part, next_token, routing in objective.losses(examples[start : start + size]):
            next_token = next_token * sum(example.n_response_tokens for example in part) / n_response_tokens
            routing = routing * sum(example.n_routed_tokens for example in part) / n_routed_tokens
            loss = next_token + objective.routing_weight * routing
            loss.backward()
            for name, value in (("loss", loss), ("next_token", next_token), ("routing", routing)):
                totals[name] += value.item()
    return dict(zip(totals, team.totals(list(totals.values())), strict=True))
