"""AdamW for a team. Every process has all weights and gradients, and the moments of its own share of the weights."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from upsafe.training.team import Team

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimiser:
    def __init__(self, parameters: Mapping[str, nn.Parameter], team: Team) -> None:
        self._parameters, self._team = parameters, team
        self._whole: torch.optim.Optimizer
        self._own: torch.optim.Optimizer
        if team.size == 1:
            self._whole = self._own = torch.optim.AdamW(parameters.values(), weight_decay=0, fused=True)
        else:
            from torch.distributed.optim import ZeroRedundancyOptimizer

            sharded = ZeroRedundancyOptimizer(list(parameters.values()), torch.optim.AdamW, weight_decay=0, fused=True)
            self._whole, self._own = sharded, sharded.optim

    def sum_and_clip_gradients(self, max_norm: float) -> float:
        """Gives their norm. The sum is in place, where DistributedDataParallel would need a copy of them all."""
        parameters = self._parameters.values()
        holders = self._team.totals([parameter.grad is not None for parameter in parameters])
        # An expert that no process gave a token keeps no gradient, so that Adam leaves it alone.
        for parameter in (parameter for parameter, count in zip(parameters, holders, strict=True) if count):
            parameter.grad = self._team.add_up(
                torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            )
        return nn.utils.clip_grad_norm_(parameters, max_norm).item()

    def step(self, learning_rate: float) -> None:
        self._whole.param_groups[0]["lr"] = learning_rate
        self._whole.step()
        self._whole.zero_grad()

    def gathered(self) -> dict[str, Tensor]:
        """For the leader, the weights and the whole state in host memory. The number of processes leaves no trace."""
        states = [self._own.state.get(parameter, {}) for parameter in self._parameters.values()]
        steps = self._team.totals([float(state.get("step", 0)) for state in states])
        whole: dict[str, Tensor] = dict(self._parameters)
        for (name, parameter), state, step in zip(self._parameters.items(), states, steps, strict=True):
            # An expert that no token has chosen yet has no state.
            if step:
                whole[f"{name}/step"] = torch.tensor(step)
                for part in _MOMENTS:
                    # The others add zeros, which leaves the owner's as it is.
                    moment = self._team.add_up(state[part] if state else torch.zeros_like(parameter))
                    if self._team.leads:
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
