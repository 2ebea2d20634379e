"""A layer's safety experts for the kernels, from a bundle's weights, and handing them to a transformers model."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from upsafe.kernels.full import FullExperts
from upsafe.kernels.launch import WHOLE, Share
from upsafe.kernels.low_rank import LowRankExperts
from upsafe.kernels.router import logits
from upsafe.model.layer import Route, UpcycledMlp, own_parameters

Experts = FullExperts | LowRankExperts


def experts_of(weights: Mapping[str, Tensor], prefix: str, like: Tensor, share: Share, routes_all: bool) -> Experts:
    """From the weights named `prefix`.NUMBER.…, in the type and on the device of `like`."""
    by_number: dict[int, dict[str, Tensor]] = {}
    for name, weight in weights.items():
        if name.startswith(f"{prefix}."):
            number, _, matrix = name.removeprefix(f"{prefix}.").partition(".")
            by_number.setdefault(int(number), {})[matrix] = weight
    experts = [by_number[number] for number in sorted(by_number)]
    if "down_proj.weight" in experts[0]:
        return FullExperts(experts, like, share, routes_all)
    return LowRankExperts(experts, like, share)


def hand_kernels_to(layer: UpcycledMlp, routes_all: bool) -> None:
    """Make a transformers layer compute with the kernels. It loses its own experts, so it cannot be trained."""
    general: Any = layer.general
    weights = own_parameters(layer.safety, general, "safety")
    experts = experts_of(weights, "safety", general.down_proj.weight.data, WHOLE, routes_all)
    if isinstance(experts, FullExperts):
        experts.adopt([general.gate_proj.weight, general.up_proj.weight], general.down_proj.weight)
    layer.kernels, layer.safety = _TransformersKernels(general, experts), nn.ModuleList()


class _TransformersKernels:
    def __init__(self, general: Any, experts: Experts) -> None:
        self._general, self._experts = general, experts

    def logits(self, hidden: Tensor, router: Tensor) -> Tensor:
        result: Tensor = logits(hidden.flatten(0, -2), router).unflatten(0, hidden.shape[:-1])
        return result

    def mix(self, tokens: Tensor, route: Route) -> Tensor:
        output: Tensor = self._experts(
            tokens, Route(route.weights.contiguous(), route.experts.int().contiguous()), self
        )
        return output

    def up(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        gate, up = self._general.gate_proj(tokens), self._general.up_proj(tokens)
        return gate, up, self._general.act_fn(gate) * up

    def down(self, activations: Tensor) -> Tensor:
        output: Tensor = self._general.down_proj(activations)
        return output
