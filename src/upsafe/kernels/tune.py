"""Choosing tile sizes by timing them on this card."""

import math
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec

import triton.testing

from upsafe.errors import UserError, one_line
from upsafe.kernels.check_experts import TOLERANCES, error_of, reference_layer
from upsafe.kernels.shape import ExpertShape
from upsafe.kernels.tiles import Tiles, candidates, using
from upsafe.kernels.trial import TrialLayer, random_weights
from upsafe.progress import say

_TOKENS = {"few": 8, "many": 1024}

Timer = Callable[[Callable[[], object]], float]


def replayed_milliseconds(call: Callable[[], object]) -> float:
    return float(triton.testing.do_bench_cudagraph(call, return_mode="median"))


def fastest(shape: ExpertShape, load: str, device: str, timer: Timer = replayed_milliseconds) -> Tiles:
    """With every token routed, since one that is not costs the same under any tiles."""
    weights = random_weights(shape, device)
    layer, reference = TrialLayer(weights, shape.top_k, "equation", _TOKENS[load]), reference_layer(shape, weights)
    layer.tokens.tau.fill_(0.5)
    tokens = layer.random_tokens(_TOKENS[load])

    def time_of(tiles: Tiles) -> float:
        try:
            with using(tiles):
                if (error := error_of(layer, reference, tokens, keeps_rows=False)) <= TOLERANCES[shape.dtype]:
                    return timer(lambda: layer(tokens))
            reason = f"it differs from the reference by {error:.3g}"
        # Such as too little shared memory. Whatever stops one candidate must not stop the others.
        except Exception as failure:
            reason = one_line(repr(failure))
        say(f"left out {tiles}: {reason}")
        return math.inf

    times = {tiles: time_of(tiles) for tiles in candidates(shape, load)}
    if times[best := min(times, key=times.__getitem__)] == math.inf:
        raise UserError(f"no tiles work on this card for {shape}")
    fused = replace(best, prefers_vllm=True)
    return fused if shape.rank is None and find_spec("vllm") and time_of(fused) < times[best] else best
