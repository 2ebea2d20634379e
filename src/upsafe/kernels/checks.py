"""Checking the kernels against their PyTorch references, on a random upcycled layer."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from upsafe.kernels.experts import experts_of
from upsafe.kernels.full import FullExperts
from upsafe.kernels.launch import WHOLE, Share
from upsafe.kernels.router import router_class
from upsafe.kernels.shape import ExpertShape
from upsafe.kernels.tiles import Tiles, using
from upsafe.model.layer import Route, UpcycledMlp, own_parameters
from upsafe.model.routing import Routing

# For the experts, as a share of the largest output: a few roundings in the type, or in float32 those of a long sum.
TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
# For routing. Near τ = 0 or 1 the temperature is a difference of two numbers near 1, which costs three digits.
TOLERANCE = 1e-4


def random_weights(shape: ExpertShape, device: str) -> dict[str, Tensor]:
    """One layer's weights, named as in a bundle, with the original block as `general`."""
    generator = torch.Generator(device).manual_seed(0)
    return {
        name: (torch.randn(size, generator=generator, device=device) / size[1] ** 0.5).to(getattr(torch, shape.dtype))
        for name, size in _sizes(shape)
    }


def _sizes(shape: ExpertShape) -> Iterator[tuple[str, tuple[int, int]]]:
    yield "router", (shape.n_experts, shape.hidden)
    going_up, going_down = (shape.inner, shape.hidden), (shape.hidden, shape.inner)
    for matrix, (rows, columns) in {"gate_proj": going_up, "up_proj": going_up, "down_proj": going_down}.items():
        yield f"general.{matrix}.weight", (rows, columns)
        for number in range(shape.n_experts - 1):
            if shape.rank is None:
                yield f"safety.{number}.{matrix}.weight", (rows, columns)
            else:
                yield f"safety.{number}.{matrix}.lora_A.weight", (shape.rank, columns)
                yield f"safety.{number}.{matrix}.lora_B.weight", (rows, shape.rank)


class TrialExperts(nn.Module):
    """A layer's experts on the kernels, outside any model.

    Unless `is_fused`, the gate and up projections are two tensors, as in transformers.
    """

    def __init__(
        self, weights: dict[str, Tensor], routes_all: bool, share: Share = WHOLE, is_fused: bool = True
    ) -> None:
        super().__init__()
        like, self.is_fused = weights["router"], is_fused
        gate_up = torch.cat([share.of(weights[f"general.{name}_proj.weight"], 0) for name in ("gate", "up")])
        self.gate_up_matrix = nn.Parameter(gate_up, requires_grad=False)
        self.down_matrix = nn.Parameter(share.of(weights["general.down_proj.weight"], 1).clone(), requires_grad=False)
        self.experts = experts_of(weights, "safety", like, share, routes_all)
        if isinstance(self.experts, FullExperts):
            self.experts.adopt([self.gate_up_matrix], self.down_matrix)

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


class TrialLayer(TrialExperts):
    """The same with a dial's router, as vLLM runs them."""

    def __init__(
        self, weights: dict[str, Tensor], routing: Routing, max_tokens: int, share: Share = WHOLE, is_fused: bool = True
    ) -> None:
        super().__init__(weights, routing.routes_every_token, share, is_fused)
        router, matrix = router_class(routing.method), weights["router"]
        self.tokens = router.tokens_class(max_tokens).to(matrix.device)
        routing_weights = router.random_weights(matrix.shape[1]) | {"layers.0.router": matrix}
        self.router = router(routing, 0, [0], routing_weights, self.tokens)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.mix(tokens, self.router(tokens))


def experts_error(shape: ExpertShape, routing: Routing, tiles: Tiles, device: str) -> float:
    """The largest `layer_error` over one and many tokens, and over the whole range of τ."""
    weights = random_weights(shape, device)
    reference, errors = reference_layer(shape, weights), []
    for n_tokens, is_fused in ((1, True), (tiles.tokens + 5, False)):
        layer = TrialLayer(weights, routing, n_tokens, is_fused=is_fused)
        for tokens in _cases(layer, n_tokens):
            with using(tiles):
                errors.append(layer_error(layer, reference, tokens))
    return max(errors)


def layer_error(layer: TrialLayer, reference: UpcycledMlp, tokens: Tensor) -> float:
    """The larger of the errors in the layer's router logits and in its output."""
    logits_error = _relative_error(layer.router.logits(tokens), reference.router_logits(tokens))
    # Both sides take the kernel's route, since rounding may settle a near tie either way. Routing has its own check.
    return max(logits_error, mixing_error(layer, reference, tokens, layer.router(tokens)))


def mixing_error(layer: TrialExperts, reference: UpcycledMlp, tokens: Tensor, route: Route) -> float:
    """As a share of the largest output. It is 1 if a token with no route differs from the base model's in any bit."""
    output, is_left_alone = layer.mix(tokens, route), ~route.weights.any(-1)
    if not torch.equal(output[is_left_alone], layer.dense(tokens)[is_left_alone]):
        return 1.0
    reference.policy = lambda *_: route
    return _relative_error(output.float(), reference(tokens.float()))


def _relative_error(ours: Tensor, right: Tensor) -> float:
    return ((ours - right).abs().max() / right.abs().max()).nan_to_num(nan=1.0).item()


def _cases(layer: TrialLayer, n_tokens: int) -> Iterator[Tensor]:
    """Sets each token's τ and offset, and gives the tokens: both ends of the dial, then a mixture of all kinds."""
    tokens, places = layer.random_tokens(n_tokens), torch.arange(n_tokens)
    for tau, offsets in ((0, 0), (1, 0), ((places + 2) % 5 / 4, (places + 1) % 7 - 1)):
        layer.tokens.tau[:], layer.tokens.offsets[:] = torch.as_tensor(tau), torch.as_tensor(offsets)
        yield tokens


def reference_layer(shape: ExpertShape, weights: Mapping[str, Tensor]) -> UpcycledMlp:
    with weights["router"].device:
        layer = UpcycledMlp(_Swiglu(shape), 0, shape.hidden, shape.n_experts, shape.rank)
    trained = own_parameters(layer.safety, layer.general, "safety") | {"router": layer.router}
    for name, parameter in (trained | dict(layer.general.named_parameters("general"))).items():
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


def routing_error(n_experts: int, routing: Routing, device: str, kernel: Callable[..., Route] | None = None) -> float:
    """The largest difference from the reference in any expert's weight, over the dial's own cases."""
    router, errors = router_class(routing.method), []
    for *tensors, variant in router.cases(routing, n_experts):
        arguments = [*(tensor.to(device) for tensor in tensors), variant]
        ours, right = (route(*arguments).dense(n_experts) for route in (kernel or router.kernel, router.reference))
        errors.append((ours - right).abs().nan_to_num(nan=1.0).max().item())
    return max(errors)
