"""SafeStart's routing rule in Triton: offset, thresholds and top K in one launch, with τ per token."""

import triton
import triton.language as tl
from torch import Tensor

from upsafe.dials.safestart import routing as reference
from upsafe.dials.upsafe.kernel import OPTIONS, TOKENS_PER_PROGRAM
from upsafe.kernels.launch import launch
from upsafe.kernels.router import empty_route, store_top_k
from upsafe.model.routing import Route


# Nothing that a recalibration or another window changes is compiled in.
@triton.jit(do_not_specialize=["n_tokens", "n_levels", "window"])  # type: ignore[untyped-decorator]
def safestart_kernel(
    logits_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    tau_ptr: tl.tensor,
    thresholds_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    n_tokens: tl.tensor,
    n_levels: tl.tensor,
    window: tl.tensor,
    level_scale: tl.tensor,
    N_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    in_range = tokens < n_tokens

    offsets = tl.load(offsets_ptr + tokens, mask=in_range, other=-1)
    tau = tl.load(tau_ptr + tokens, mask=in_range, other=0.0).to(tl.float32)
    level = tl.minimum(tl.maximum((tau * level_scale).to(tl.int32), 0), n_levels - 1)
    in_watch = (offsets >= window).to(tl.int32)
    score = tl.load(scores_ptr + 2 * tokens + (offsets != 0).to(tl.int32), mask=in_range, other=0.0)
    engaged = (offsets >= 0) & (score > tl.load(thresholds_ptr + 2 * level + in_watch))

    columns = tl.arange(0, COLUMNS)[None, :]
    is_safety_expert = (columns > 0) & (columns < N_EXPERTS)
    cells = logits_ptr + tokens[:, None] * N_EXPERTS + columns
    logits = tl.load(cells, mask=in_range[:, None] & is_safety_expert, other=0.0).to(tl.float32)
    logits = tl.where(is_safety_expert, logits, float("-inf"))
    store_top_k(logits, 1.0, engaged, tokens, in_range, weights_ptr, experts_ptr, N_EXPERTS, TOP_K)


def _constants(n_experts: int, top_k: int) -> dict[str, int]:
    columns = triton.next_power_of_2(n_experts)
    return {"N_EXPERTS": n_experts, "TOP_K": top_k, "COLUMNS": columns, "TOKENS": TOKENS_PER_PROGRAM}


def route(
    logits: Tensor, scores: Tensor, offsets: Tensor, tau: Tensor, thresholds: Tensor, rule: reference.WindowRule
) -> Route:
    """The same as `upsafe.model.safestart.route`."""
    n_tokens, n_experts = logits.shape
    chosen = empty_route(logits, rule.top_k)
    launch(
        safestart_kernel,
        (triton.cdiv(n_tokens, TOKENS_PER_PROGRAM),),
        *(tensor.contiguous() for tensor in (logits, scores, offsets.int(), tau, thresholds)),
        *chosen,
        n_tokens,
        len(thresholds),
        rule.window,
        reference.level_scale(len(thresholds)),
        **_constants(n_experts, rule.top_k),
        **OPTIONS,
    )
    return chosen
