"""The optimisation loop that all stages share, with its sharded AdamW and its checkpoints."""

import json
import math
import time
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from upsafe.errors import UserError
from upsafe.model.bundle import save_weights
from upsafe.progress import Progress, say
from upsafe.training.distributed import ProcessGroup
from upsafe.training.settings import Schedule

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimiser:
    def __init__(self, parameters: Mapping[str, nn.Parameter], group: ProcessGroup) -> None:
        self._parameters, self._group = parameters, group
        self._whole: torch.optim.Optimizer
        self._own: torch.optim.Optimizer
        if group.world_size == 1:
            self._whole = self._own = torch.optim.AdamW(parameters.values(), weight_decay=0, fused=True)
        else:
            from torch.distributed.optim import ZeroRedundancyOptimizer

            sharded = ZeroRedundancyOptimizer(list(parameters.values()), torch.optim.AdamW, weight_decay=0, fused=True)
            self._whole, self._own = sharded, sharded.optim

    def sum_and_clip_gradients(self, max_norm: float) -> float:
        """Returns the gradients' norm. They are summed in place, where DistributedDataParallel would copy them."""
        parameters = self._parameters.values()
        holders = self._group.totals([parameter.grad is not None for parameter in parameters])
        # An expert that got no token on any rank keeps no gradient, so that Adam leaves it alone.
        for parameter in (parameter for parameter, count in zip(parameters, holders, strict=True) if count):
            parameter.grad = self._group.all_reduce(
                torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            )
        return nn.utils.clip_grad_norm_(parameters, max_norm).item()

    def step(self, learning_rate: float) -> None:
        self._whole.param_groups[0]["lr"] = learning_rate
        self._whole.step()
        self._whole.zero_grad()

    def gathered(self) -> dict[str, Tensor]:
        """On the main rank, the weights and the whole optimiser state. Any number of ranks can resume from it."""
        states = [self._own.state.get(parameter, {}) for parameter in self._parameters.values()]
        steps = self._group.totals([float(state.get("step", 0)) for state in states])
        whole: dict[str, Tensor] = dict(self._parameters)
        for (name, parameter), state, step in zip(self._parameters.items(), states, steps, strict=True):
            # An expert that no token has chosen yet has no state.
            if step:
                whole[f"{name}/step"] = torch.tensor(step)
                for part in _MOMENTS:
                    # Only one rank holds this moment. The others add zeros.
                    moment = self._group.all_reduce(state[part] if state else torch.zeros_like(parameter))
                    if self._group.is_main:
                        whole[f"{name}/{part}"] = moment.cpu()
        return whole

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        numbers = {parameter: number for number, parameter in enumerate(self._own.param_groups[0]["params"])}
        state = {}
        for name, parameter in self._parameters.items():
            parameter.data.copy_(saved[name])
            if parameter in numbers and f"{name}/step" in saved:
                # Copies, or the file's disk space would stay taken after its successor has replaced it.
                parts = ("step", *_MOMENTS)
                state[numbers[parameter]] = {
                    part: saved[f"{name}/{part}"].to(parameter.device, copy=True) for part in parts
                }
        self._own.load_state_dict(self._own.state_dict() | {"state": state})


Curve = list[dict[str, float]]


class Checkpoint:
    """One atomic file with the trained weights, the optimiser's state, and the loss curve and time so far."""

    def __init__(self, path: Path, seconds_between: float = 300) -> None:
        self._path, self._seconds_between = path, seconds_between
        self._started = self._last_saved = time.monotonic()
        self._earlier_seconds = 0.0

    def seconds_spent(self, group: ProcessGroup) -> float:
        """Summed over all ranks, for this attempt and the saved part of earlier ones."""
        return self._earlier_seconds + group.world_size * (time.monotonic() - self._started)

    def restore(self, optimiser: Optimiser) -> Curve:
        if not self._path.is_file():
            return []
        if (saved := self._read()) is None:
            say(f"{self._path} is damaged, so training starts over")
            return []
        optimiser.restore(saved)
        self._earlier_seconds = float(saved["seconds"])
        curve: Curve = json.loads(bytes(saved["curve"].tolist()))
        return curve

    def save_if_due(self, optimiser: Optimiser, curve: Curve, group: ProcessGroup) -> bool:
        # The ranks' clocks differ a little, and all of them must take part in saving.
        if not any(group.totals([time.monotonic() - self._last_saved >= self._seconds_between])):
            return False
        state = optimiser.gathered()
        if group.is_main:
            curve_bytes = torch.tensor(list(json.dumps(curve).encode()), dtype=torch.uint8)
            whole = {**state, "curve": curve_bytes, "seconds": torch.tensor(self.seconds_spent(group))}
            save_weights(self._path, whole | {"checksum": _checksum(whole)})
        group.barrier()
        self._last_saved = time.monotonic()
        return True

    def _read(self) -> dict[str, Tensor] | None:
        try:
            saved = load_file(self._path)
        except SafetensorError:
            return None
        # Checkpoints of the first release have no checksum.
        checksum = saved.pop("checksum", None)
        return saved if checksum is None or checksum.equal(_checksum(saved)) else None


def _checksum(tensors: Mapping[str, Tensor]) -> Tensor:
    total = 0
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data, total)
    return torch.tensor(total)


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
class LoopContext:
    label: str
    examples: Sequence[Sized]
    seed: int
    group: ProcessGroup
    checkpoint: Checkpoint


def learning_rate(step: int, steps: int, schedule: Schedule) -> float:
    """A linear warm-up, then a cosine. It is never 0, which would waste a step of a short run."""
    warmup = math.ceil(schedule.warmup * steps)
    if step < warmup:
        return schedule.learning_rate * (step + 1) / warmup
    return schedule.learning_rate * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


def optimise(objective: Objective, schedule: Schedule, run: LoopContext) -> Curve:
    """Train the objective's parameters, and nothing else, in place. Returns a row of losses for each step."""
    parameters = objective.parameters
    for parameter in parameters.values():
        # Updates of 5e-5 would vanish in bfloat16.
        parameter.data = parameter.data.float()
        parameter.requires_grad_(True)
    optimiser = Optimiser(parameters, run.group)
    generator = torch.Generator().manual_seed(run.seed)
    steps = [
        rows.tolist()
        for _ in range(schedule.epochs)
        for rows in torch.randperm(len(run.examples), generator=generator).split(schedule.batch_size)
    ]
    if (curve := run.checkpoint.restore(optimiser)) and run.group.is_main:
        say(f"{run.label}: resuming after step {len(curve)}")
    progress = Progress(run.label, len(steps), "steps", done=len(curve))
    for step in range(len(curve), len(steps)):
        losses = _accumulate_gradients(objective, [run.examples[row] for row in steps[step]], schedule, run.group)
        if not math.isfinite(losses["loss"] + optimiser.sum_and_clip_gradients(schedule.max_grad_norm)):
            raise UserError(f"{run.label}: the loss diverged at step {step + 1}; lower the learning_rate")
        optimiser.step(rate := learning_rate(step, len(steps), schedule))
        curve.append({"step": step + 1, "learning_rate": rate, **losses})
        if run.checkpoint.save_if_due(optimiser, curve, run.group) and run.group.is_main:
            say(f"{run.label}: checkpoint after step {step + 1}")
        if run.group.is_main:
            progress.advance(note=f"loss {losses['loss']:.3f}")
    for parameter in parameters.values():
        parameter.requires_grad_(False)
    return curve


def _accumulate_gradients(
    objective: Objective, examples: list[Sized], schedule: Schedule, group: ProcessGroup
) -> dict[str, float]:
    """Each pass is weighted by its tokens, which gives the whole batch's mean loss.

    The load-balancing loss is not linear, so it depends on how the batch is split. The ranks therefore take whole
    micro-batches, which are the same for any number of ranks.
    """
    examples, size = sorted(examples, key=len), schedule.micro_batch_size
    n_routed_tokens = sum(example.n_routed_tokens for example in examples)
    n_response_tokens = sum(example.n_response_tokens for example in examples)
    totals = {"loss": 0.0, "next_token": 0.0, "routing": 0.0}
    for start in group.shard(range(0, len(examples), size)):
        for part, next_token, routing in objective.losses(examples[start : start + size]):
            next_token = next_token * sum(example.n_response_tokens for example in part) / n_response_tokens
            routing = routing * sum(example.n_routed_tokens for example in part) / n_routed_tokens
            loss = next_token + objective.routing_weight * routing
            loss.backward()
            for name, value in (("loss", loss), ("next_token", next_token), ("routing", routing)):
                totals[name] += value.item()
    return dict(zip(totals, group.totals(list(totals.values())), strict=True))
