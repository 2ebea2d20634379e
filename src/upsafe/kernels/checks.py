"""Checking the kernels against their PyTorch references, on a random upcycled layer."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from upsafe.dials.safestart import kernel as safestart_kernel
from upsafe.dials.safestart import routing as safestart
from upsafe.dials.safestart.routing import Gate, WindowRule
from upsafe.dials.upsafe import kernel as routing_kernel
from upsafe.kernels.experts import experts_of
from upsafe.kernels.full import FullExperts
from upsafe.kernels.launch import WHOLE, Share
from upsafe.kernels.router import Router, StepTokens
from upsafe.kernels.shape import SAFESTART, ExpertShape
from upsafe.kernels.tiles import Tiles, using
from upsafe.model import routing
from upsafe.model.layer import UpcycledMlp, own_parameters
from upsafe.model.routing import Route, TemperatureRule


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


# Of the largest output: a few roundings in the type, or for float32 a long sum's.
TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}


def experts_error(shape: ExpertShape, gate: str, tiles: Tiles, device: str) -> float:
    """As a share of the largest output. A row that should be the original's, and differs in any bit, counts as 1."""
    weights = random_weights(shape, device)
    reference, errors = reference_layer(shape, weights), []
    for n_tokens, is_fused in ((1, True), (tiles.tokens + 5, False)):
        layer = TrialLayer(weights, shape.top_k, gate, n_tokens, is_fused=is_fused)
        for tokens in _cases(layer, n_tokens):
            with using(tiles):
                errors.append(error_of(layer, reference, tokens, keeps_rows=gate == SAFESTART))
    return max(errors)


def error_of(layer: TrialLayer, reference: UpcycledMlp, tokens: Tensor, keeps_rows: bool) -> float:
    route: Route = layer.router(tokens)
    output = layer.mix(tokens, route)
    # The kernel's own route, since rounding may settle a near tie either way. Routing has its own check.
    reference.policy = lambda *_: route
    pairs = [
        (output.float(), reference(tokens.float())),
        (layer.router.logits(tokens), reference.router_logits(tokens)),
    ]
    is_left_alone = ~route.weights.any(-1)
    if keeps_rows and not torch.equal(output[is_left_alone], layer.dense(tokens)[is_left_alone]):
        return 1.0
    return max(((ours - right).abs().max() / right.abs().max()).nan_to_num(nan=1.0).item() for ours, right in pairs)


def _cases(layer: TrialLayer, n_tokens: int) -> Iterator[Tensor]:
    """Sets each token's τ and offset, and gives the tokens: both ends of the dial, then a mixture of all kinds."""
    tokens, places = layer.random_tokens(n_tokens), torch.arange(n_tokens)
    for tau, offsets in ((0, 0), (1, 0), ((places + 2) % 5 / 4, (places + 1) % 7 - 1)):
        layer.tokens.tau[:], layer.tokens.offsets[:] = torch.as_tensor(tau), torch.as_tensor(offsets)
        yield tokens


def reference_layer(shape: ExpertShape, weights: Mapping[str, Tensor]) -> UpcycledMlp:
    with weights["router"].device:
        layer = UpcycledMlp(_Swiglu(shape), 0, shape.hidden, shape.n_experts, shape.rank)
    own = own_parameters(layer.safety, layer.general, "safety") | {"router": layer.router}
    for name, parameter in (own | dict(layer.general.named_parameters("general"))).items():
        parameter.data.copy_(weights[name])
    return layer


class _Swiglu(nn.Module):
    def __init__(self, shape: ExpertShape) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(shape.hidden, shape.inner, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(shape.inner, shape.hidden, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        output: Tensor = self.down_proj(nn.functional.silu(self.gate_proj(hidden)) * self.up_proj(hidden))
        return output


# Near τ = 0 or 1 the temperature is a difference of two numbers close to 1, which costs float32 three digits.
TOLERANCE = 1e-4

_SIZES = (1, 127, 1001)

_Route = Callable[..., Route]


def routing_error(n_experts: int, top_k: int, gate: str, device: str, route: _Route | None = None) -> float:
    """The largest difference in any expert's weight, over odd sizes, both ends of the dial, ties and saturation."""
    reference: _Route
    kernel: _Route
    if gate == SAFESTART:
        reference, kernel, cases = safestart.route, safestart_kernel.route, _safestart_cases(n_experts, top_k)
    else:
        reference, kernel, cases = routing.route, routing_kernel.route, _temperature_cases(n_experts, top_k, gate)
    errors = []
    for *tensors, rule in cases:
        arguments = [*(tensor.to(device) for tensor in tensors), rule]
        difference = (route or kernel)(*arguments).dense(n_experts) - reference(*arguments).dense(n_experts)
        errors.append(difference.abs().nan_to_num(nan=1.0).max().item())
    return max(errors)


def _temperature_cases(n_experts: int, top_k: int, gate: str) -> Iterator[tuple[Any, ...]]:
    for n_tokens, bias_scale in itertools.product(_SIZES, (1.0, 12.5)):
        yield *_logits_and_tau(n_tokens, n_experts), TemperatureRule(top_k, gate, bias_scale)


def _safestart_cases(n_experts: int, top_k: int) -> Iterator[tuple[Any, ...]]:
    for n_tokens, (window, n_prompts) in itertools.product(_SIZES, ((1, 19), (4, 399))):
        generator = torch.Generator().manual_seed(n_tokens + window)
        logits, tau = _logits_and_tau(n_tokens, n_experts)
        # Values of τ on the edge between two rows of the thresholds, and scores that equal a threshold.
        steps = torch.randint(n_prompts + 1, (n_tokens,), generator=generator)
        tau[4::5] = (steps / (n_prompts + 1))[4::5]
        thresholds = torch.randn(n_prompts + 2, 2, generator=generator).sort(0, descending=True).values
        scores = torch.randn(n_tokens, 2, generator=generator)
        scores[4::10], scores[9::10] = thresholds[steps[4::10], :1], thresholds[steps[9::10] - 1, :1]
        thresholds[0], thresholds[-1, safestart.START] = torch.inf, -torch.inf
        offsets = torch.randint(-2, window + 3, (n_tokens,), generator=generator)
        yield logits, scores, offsets, tau, thresholds, WindowRule(top_k, window)


def _logits_and_tau(n_tokens: int, n_experts: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(n_tokens)
    logits = 2 * torch.randn(n_tokens, n_experts, generator=generator)
    logits[1::7] = 0
    logits[2::7] = logits[2::7].round()
    logits[3::7] = 30 * logits[3::7].sign()
    tau = 0.02 + 0.96 * torch.rand(n_tokens, generator=generator)
    for start, value in enumerate((0.0, 0.5, 1.0), 1):
        tau[start::5] = value
    return logits, tau
