"""Time one upcycled layer, routing included, at Qwen2.5-7B's shapes in bfloat16, under CUDA-graph replay.

PYTHONPATH=src python benchmarks/layer.py

It needs a GPU, and only torch, triton, transformers and peft. Every contender is compiled, as vLLM would compile it.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from upsafe.dials.safestart.gate import PEAK, is_engaged
from upsafe.dials.safestart.policy import route_engaged
from upsafe.dials.safestart.routing import SafeStartRouting
from upsafe.dials.upsafe import routing
from upsafe.kernels.build import fastest, replayed_milliseconds
from upsafe.kernels.checks import TOLERANCES, TrialLayer, random_weights
from upsafe.kernels.shape import ExpertShape
from upsafe.kernels.tiles import FEW_TOKENS, LOADS, candidates, using
from upsafe.model.routing import Routing

QWEN_7B = ExpertShape(3584, 18944, 4, 2, 16, "bfloat16")


class Case(NamedTuple):
    rank: int | None
    rule: Routing
    tau: float
    target: str
    # Every token is a request's last prompt token, which the gate reads, or else one of its answer.
    offset: int = 0
    is_latched: bool = False


CASES = {
    "SafeStart, the gate reads prompts": Case(16, SafeStartRouting(), 0, "ours / dense at most 1.05"),
    "SafeStart, untouched answers": Case(16, SafeStartRouting(), 0, "ours / dense at most 1.05", offset=1),
    "SafeStart, touched answers": Case(16, SafeStartRouting(), 1, "ours / dense at most 1.15", 1, is_latched=True),
    # At 0.5 every token has two experts with weight, which is the most work.
    "upsafe, full experts": Case(
        None, routing.TemperatureRouting(), 0.5, "authors' / ours at least 1.5 from 1,024 tokens"
    ),
}


class PlainTorch:
    """The layer with fixed shapes and no Triton of ours. So both ways compute every expert for every token."""

    def __init__(self, layer: TrialLayer, weights: dict[str, Tensor], shape: ExpertShape) -> None:
        self._layer, self._weights, self._shape = layer, weights, shape

    def reference(self, tokens: Tensor) -> Tensor:
        """Low-rank experts share the base products, and are mixed before the down projection."""
        if self._shape.rank is None:
            return self.authors(tokens)
        shares = self._shares(tokens)
        gate, up, activations = self._layer.up(tokens)
        mixed, update = shares[0] * activations, 0
        for number, share in enumerate(shares[1:]):
            own = silu(gate + self._update(number, "gate", tokens)) * (up + self._update(number, "up", tokens))
            mixed, update = mixed + share * own, update + share * self._update(number, "down", own)
        return (self._layer.down(mixed.to(tokens.dtype)) + update).to(tokens.dtype)

    def authors(self, tokens: Tensor) -> Tensor:
        """Each expert is a whole MLP."""
        shares = self._shares(tokens)
        mixed = shares[0] * self._layer.dense(tokens)
        for number, share in enumerate(shares[1:]):
            own = silu(self._product(number, "gate", tokens)) * self._product(number, "up", tokens)
            mixed = mixed + share * self._product(number, "down", own)
        return mixed.to(tokens.dtype)

    def _shares(self, tokens: Tensor) -> Tensor:
        router, n = self._layer.router, tokens.shape[0]
        if isinstance(router.routing, SafeStartRouting):
            route = route_engaged(tokens, router.matrix, is_engaged(router.tokens.carry[:n]), router.routing.top_k)
        else:
            route = routing.route(linear(tokens.float(), router.matrix), router.tokens.tau[:n], router.routing)
        safety = route.dense(self._shape.n_experts)[:, 1:]
        return torch.cat([1 - safety.sum(-1, keepdim=True), safety], dim=1).T[..., None]

    def _product(self, number: int, matrix: str, inputs: Tensor) -> Tensor:
        if self._shape.rank is None:
            return linear(inputs, self._weights[f"safety.{number}.{matrix}_proj.weight"])
        return linear(inputs, self._weights[f"general.{matrix}_proj.weight"]) + self._update(number, matrix, inputs)

    def _update(self, number: int, matrix: str, inputs: Tensor) -> Tensor:
        a, b = (self._weights[f"safety.{number}.{matrix}_proj.lora_{factor}.weight"] for factor in "AB")
        return linear(linear(inputs, a), b)


def contenders(
    shape: ExpertShape, case: Case, max_tokens: int, device: str
) -> tuple[TrialLayer, dict[str, Callable[[Tensor], Tensor]]]:
    weights = random_weights(shape, device)
    layer = TrialLayer(weights, case.rule, max_tokens)
    layer.tokens.tau.fill_(case.tau)
    layer.tokens.offsets.fill_(case.offset)
    if case.is_latched:
        layer.tokens.carry[:, PEAK] = torch.inf
    plain, ways = PlainTorch(layer, weights, shape), {"dense": layer.dense, "ours": layer}
    # Plain torch computes every expert anyway, so it is timed only where they are needed.
    return layer, ways | ({"reference": plain.reference, "authors'": plain.authors} if case.tau else {})


def agree(ours: Tensor, theirs: Tensor, dtype: str) -> bool:
    """In all but the odd row, whose near tie the two routers may settle differently."""
    is_close = (ours - theirs).abs().amax(-1) <= TOLERANCES[dtype] * theirs.abs().max()
    return bool(is_close.float().mean() >= 0.99)


@torch.inference_mode()
def time_case(name: str, case: Case, counts: list[int], tunes: bool) -> None:
    shape = replace(QWEN_7B, rank=case.rank)
    tiles = {load: fastest(shape, load, "cuda") if tunes else candidates(shape, load)[0] for load in LOADS}
    layer, ways = contenders(shape, case, max(counts), "cuda")
    print(f"\n{name}. Target: {case.target}.\n{tiles}\n")
    print("| Tokens | Dense, ms |", *(f"{way} / dense |" for way in list(ways)[1:]))
    print("|---" * (1 + len(ways)) + "|")
    for n_tokens in counts:
        torch.compiler.reset()
        tokens = layer.random_tokens(n_tokens)
        compiled = [torch.compile(way, fullgraph=True, dynamic=False) for way in ways.values()]
        with using(tiles["few" if n_tokens <= FEW_TOKENS else "many"]):
            untouched, output, *others = (way(tokens) for way in compiled)
            if not all(agree(output, other, shape.dtype) for other in others or [untouched]):
                sys.exit(f"{name}: the contenders disagree at {n_tokens} tokens")
            # In turns, and the best of each, since a GPU slows as it warms.
            rounds = [[replayed_milliseconds(lambda: way(tokens)) for way in compiled] for _ in range(3)]  # noqa: B023
        dense, *times = map(min, zip(*rounds, strict=True))
        print(f"| {n_tokens} | {dense:.3f} |", *(f"{each / dense:.3f} |" for each in times), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 64, 256, 1024, 8192])
    parser.add_argument("--default-tiles", action="store_true", help="skip the tuning that build_kernel does")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU here, and the speed of Triton's interpreter says nothing")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for case_name, each_case in CASES.items():
        time_case(case_name, each_case, arguments.tokens, not arguments.default_tiles)
