"""Checking the experts' kernels against the layer that training uses, in float32."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from upsafe.kernels.shape import SAFESTART, ExpertShape
from upsafe.kernels.tiles import Tiles, using
from upsafe.kernels.trial import TrialLayer, random_weights
from upsafe.model.experts import own_parameters
from upsafe.model.layer import UpcycledMlp
from upsafe.model.routing import Route

# Of the largest output: a few roundings in the type, or for float32 a long sum's.
TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}


def largest_error(shape: ExpertShape, gate: str, tiles: Tiles, device: str) -> float:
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
