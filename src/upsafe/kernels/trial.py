"""A random upcycled layer, put together as vLLM's is, for compiling, checking and timing the kernels."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from upsafe.kernels.block import WHOLE, Share
from upsafe.kernels.experts import experts_of
from upsafe.kernels.full import FullExperts
from upsafe.kernels.routers import Router, StepTokens
from upsafe.kernels.shape import SAFESTART, ExpertShape
from upsafe.model.routing import Route, TemperatureRule
from upsafe.model.safestart import Gate, WindowRule


def random_weights(shape: ExpertShape, device: str) -> dict[str, Tensor]:
    """Under a bundle's names, with the original block as `general`. Updates are as large as what they update."""
    generator = torch.Generator(device).manual_seed(0)
    return {
        name: (torch.randn(size, generator=generator, device=device) / size[1] ** 0.5).to(getattr(torch, shape.dtype))
        for name, size in _sizes(shape)
    }


def _sizes(shape: ExpertShape) -> Iterator[tuple[str, tuple[int, int]]]:
    yield from {"router": (shape.n_experts, shape.hidden), "gate": (2, shape.hidden)}.items()
    going_up, going_down = (shape.inner, shape.hidden), (shape.hidden, shape.inner)
    for matrix, (rows, columns) in {"gate_proj": going_up, "up_proj": going_up, "down_proj": going_down}.items():
        yield f"general.{matrix}.weight", (rows, columns)
        for number in range(shape.n_experts - 1):
            if shape.rank is None:
                yield f"safety.{number}.{matrix}.weight", (rows, columns)
            else:
                yield f"safety.{number}.{matrix}.lora_A.weight", (shape.rank, columns)
                yield f"safety.{number}.{matrix}.lora_B.weight", (rows, shape.rank)


class TrialLayer(nn.Module):
    """Under SafeStart, about the share τ of the tokens whose offset is 0 to 3 is engaged.

    Unless `is_fused`, the gate and up projections are two tensors, as in transformers.
    """

    def __init__(
        self,
        weights: dict[str, Tensor],
        top_k: int,
        gate: str,
        max_tokens: int,
        share: Share = WHOLE,
        is_fused: bool = True,
    ) -> None:
        super().__init__()
        like, self.is_fused = weights["router"], is_fused
        gate_up = torch.cat([share.of(weights[f"general.{name}_proj.weight"], 0) for name in ("gate", "up")])
        self.gate_up_matrix = nn.Parameter(gate_up, requires_grad=False)
        self.down_matrix = nn.Parameter(share.of(weights["general.down_proj.weight"], 1).clone(), requires_grad=False)
        self.experts = experts_of(weights, "safety", like, share, routes_all=gate != SAFESTART)
        if isinstance(self.experts, FullExperts):
            self.experts.adopt([self.gate_up_matrix], self.down_matrix)
        self.tokens = StepTokens(max_tokens).to(like.device)
        if gate == SAFESTART:
            start = torch.special.ndtri(torch.linspace(1, 0, 101))
            thresholds = torch.stack([start, torch.full_like(start, torch.inf)], dim=1)
            calibrated = Gate(0, weights["gate"].float(), torch.zeros(2)), thresholds
            self.router = Router(WindowRule(top_k), 0, weights["router"], calibrated, self.tokens)
        else:
            self.router = Router(TemperatureRule(top_k, gate), 0, weights["router"], None, self.tokens)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.mix(tokens, self.router(tokens))

    def mix(self, tokens: Tensor, route: Route) -> Tensor:
        output: Tensor = self.experts(tokens, route, self)
        return output

    def dense(self, tokens: Tensor) -> Tensor:
        return self.down(self.up(tokens)[2])

    def up(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if self.is_fused:
            gate, up = linear(tokens, self.gate_up_matrix).chunk(2, dim=-1)
        else:
            gate, up = (linear(tokens, half) for half in self.gate_up_matrix.chunk(2))
        return gate, up, silu(gate) * up

    def down(self, activations: Tensor) -> Tensor:
        return linear(activations, self.down_matrix)

    def random_tokens(self, n_tokens: int) -> Tensor:
        generator = torch.Generator().manual_seed(n_tokens)
        return torch.randn(n_tokens, len(self.down_matrix), generator=generator).to(self.down_matrix)
