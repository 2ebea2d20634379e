"""Choosing tile sizes by timing them on this card."""

from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec

import triton.testing
from triton.runtime.errors import OutOfResources

from upsafe.errors import one_line
from upsafe.kernels.check_experts import TOLERANCES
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
    layer = TrialLayer(random_weights(shape, device), shape.top_k, "equation", _TOKENS[load])
    layer.tokens.tau.fill_(0.5)
    tokens, times = layer.random_tokens(_TOKENS[load]), {}
    for tiles in candidates(shape, load):
        try:
            with using(tiles):
                times[tiles] = timer(lambda: layer(tokens))
        except OutOfResources as error:
            say(f"{tiles} does not fit this card: {one_line(error)}")
    best = min(times, key=times.__getitem__)
    if shape.rank is not None or not find_spec("vllm"):
        return best
    with using(best):
        ours = layer(tokens)
    with using(fused := replace(best, prefers_vllm=True)):
        try:
            agrees = (layer(tokens) - ours).abs().max() <= TOLERANCES[shape.dtype] * ours.abs().max()
            return fused if agrees and timer(lambda: layer(tokens)) < times[best] else best
        # It is only an alternative, so whatever stops it must not stop the build.
        except Exception as error:
            say(f"vLLM's fused MoE does not run here: {one_line(repr(error))}")
            return best
