"""SafeStart in Triton: the gate's scores, the latch, and the routes of the engaged tokens.

A step's tokens are one flat sequence in which each request begins anew, so no launch depends on the number of requests.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from upsafe.dials.safestart.gate import FRESH_STATE, TURN_PEAK, Gate, LatchRule, Tokens, is_engaged, level_scale
from upsafe.dials.safestart.kernel_cases import random_gate, routing_cases
from upsafe.dials.safestart.policy import Operations
from upsafe.dials.safestart.routing import THRESHOLDS, SafeStartRouting
from upsafe.kernels import narrow
from upsafe.kernels.launch import constant, launch
from upsafe.kernels.narrow import narrow_product, narrow_sizes
from upsafe.kernels.router import OPTIONS, Router, StatefulTokens, empty_route, store_top_k
from upsafe.model.answer_marks import ANSWER_STARTS, TURN_STARTS
from upsafe.model.layer import Route
from upsafe.model.routing import Routing, Weights

_LATCHED_AT_ONCE = 256
_TURN_STARTS, _ANSWER_STARTS = tl.constexpr(TURN_STARTS), tl.constexpr(ANSWER_STARTS)


@triton.jit  # type: ignore[untyped-decorator]
def _row_of_thresholds(tau: tl.tensor, level_scale: tl.tensor, n_levels: tl.tensor) -> tl.tensor:
    return 2 * tl.minimum(tl.maximum((tau * level_scale).to(tl.int32), 0), n_levels - 1)


# Nothing that a recalibration changes is compiled in.
@triton.jit(do_not_specialize=["n_tokens", "n_units", "n_levels", "window"])  # type: ignore[untyped-decorator]
def score_kernel(
    hidden_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    output_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    tau_ptr: tl.tensor,
    thresholds_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    n_tokens: tl.tensor,
    n_units: tl.tensor,
    hidden: tl.tensor,
    n_levels: tl.tensor,
    level_scale: tl.tensor,
    window: tl.tensor,
    TOKENS: tl.constexpr,
    UNITS: tl.constexpr,
    SLICES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """What each group of the gate's units adds to each token's score and follow-up output: [groups, 2, tokens]."""
    tokens = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    in_range = tokens < n_tokens
    offsets = tl.load(offsets_ptr + tokens, mask=in_range, other=0)
    row = _row_of_thresholds(tl.load(tau_ptr + tokens, mask=in_range, other=0.0), level_scale, n_levels)
    # With the watch off an answer's tokens decide nothing, so a step that only decodes reads none of the gate.
    is_read = in_range & ((offsets < window) | (tl.load(thresholds_ptr + row + 1) < float("inf")))
    part, follow_up = tl.zeros((TOKENS, 1), tl.float32), tl.zeros((TOKENS, 1), tl.float32)
    if tl.max(is_read.to(tl.int32)) > 0:
        units = (tl.program_id(1) * UNITS + tl.arange(0, UNITS))[None, :]
        is_unit = units < n_units
        inputs = narrow_product(hidden_ptr, tokens, is_read, weight_ptr, units, is_unit, hidden, SLICES, DEPTH)
        active = tl.maximum(inputs + tl.load(bias_ptr + units, mask=is_unit, other=0.0), 0.0)
        output = tl.load(output_ptr + tl.where(offsets > 0, n_units, 0) + units, mask=is_read & is_unit, other=0.0)
        part = tl.sum(active * output, axis=1, keep_dims=True)
        last_row = tl.load(output_ptr + 2 * n_units + units, mask=is_unit, other=0.0)
        follow_up = tl.sum(active * last_row, axis=1, keep_dims=True)
    tl.store(parts_ptr + 2 * tl.program_id(1) * n_tokens + tokens, part, mask=in_range)
    tl.store(parts_ptr + (2 * tl.program_id(1) + 1) * n_tokens + tokens, follow_up, mask=in_range)


@triton.jit  # type: ignore[untyped-decorator]
def _decay_and_add(
    decay: tl.tensor, total: tl.tensor, later_decay: tl.tensor, later_total: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    # A product with 0 would let one request's NaN into the next.
    return decay * later_decay, tl.where(later_decay == 0, later_total, later_decay * total + later_total)


@triton.jit  # type: ignore[untyped-decorator]
def _highest_since_beginning(
    begins: tl.tensor, value: tl.tensor, later_begins: tl.tensor, later_value: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return begins | later_begins, tl.where(later_begins != 0, later_value, tl.maximum(value, later_value))


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["n_tokens", "n_parts", "n_levels", "window", "reads_prompt"]
)
def latch_kernel(
    parts_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    tau_ptr: tl.tensor,
    begins_ptr: tl.tensor,
    carry_ptr: tl.tensor,
    boundaries_ptr: tl.tensor,
    thresholds_ptr: tl.tensor,
    states_ptr: tl.tensor,
    engaged_ptr: tl.tensor,
    n_tokens: tl.tensor,
    n_parts: tl.tensor,
    n_levels: tl.tensor,
    level_scale: tl.tensor,
    window: tl.tensor,
    reads_prompt: tl.tensor,
    smoothing: tl.tensor,
    TOKENS: tl.constexpr,
) -> None:
    """One program scans the step block by block: the smoothed score, then its peaks, then the latch."""
    places = tl.arange(0, TOKENS)
    last_smoothed, last_in_turn, last_peak = 0.0, float("-inf"), float("-inf")
    for start in range(0, n_tokens, TOKENS):
        tokens = start + places
        in_range = tokens < n_tokens
        offsets = tl.load(offsets_ptr + tokens, mask=in_range, other=-1)
        row = _row_of_thresholds(tl.load(tau_ptr + tokens, mask=in_range, other=0.0), level_scale, n_levels)
        has_carry = tl.load(begins_ptr + tokens, mask=in_range, other=0) != 0
        carry = carry_ptr + 3 * tokens
        carried = tl.where(has_carry, tl.load(carry, mask=in_range, other=0.0), last_smoothed)
        carried_in_turn = tl.where(has_carry, tl.load(carry + 1, mask=in_range, other=0.0), last_in_turn)
        carried_peak = tl.where(has_carry, tl.load(carry + 2, mask=in_range, other=0.0), last_peak)
        threshold = tl.load(thresholds_ptr + row + (offsets >= window).to(tl.int32))
        boundaries = tl.load(boundaries_ptr + tokens, mask=in_range, other=0).to(tl.int32)
        starts_turn, starts_answer = (boundaries & _TURN_STARTS) != 0, (boundaries & _ANSWER_STARTS) != 0
        scores, follow_up = tl.zeros((TOKENS,), tl.float32), tl.zeros((TOKENS,), tl.float32)
        for part in tl.range(0, n_parts, loop_unroll_factor=4):
            scores += tl.load(parts_ptr + 2 * part * n_tokens + tokens, mask=in_range, other=0.0)
            follow_up += tl.load(parts_ptr + (2 * part + 1) * n_tokens + tokens, mask=starts_answer, other=0.0)

        begins, decides = has_carry | (places == 0), offsets >= 0
        restarts, resumes_turn = begins | starts_turn, begins & ~starts_turn
        added = (1 - smoothing) * scores + tl.where(resumes_turn, smoothing * carried, 0.0)
        _, smoothed = tl.associative_scan((tl.where(restarts, 0.0, smoothing), added), 0, _decay_and_add)

        counted = tl.where(decides | (reads_prompt != 0), smoothed, float("-inf"))
        in_turn = tl.where(resumes_turn, tl.maximum(counted, carried_in_turn), counted)
        _, in_turn = tl.associative_scan((restarts.to(tl.int32), in_turn), 0, _highest_since_beginning)

        counted = tl.where(begins, tl.maximum(counted, carried_peak), counted)
        stands_alone = starts_answer & (follow_up <= 0)
        peak = tl.where(stands_alone, in_turn, counted)
        _, peak = tl.associative_scan(((begins | stands_alone).to(tl.int32), peak), 0, _highest_since_beginning)

        # The prompt's peak is compared once. After it, each token stands alone against its own threshold.
        compared = tl.where(offsets == 0, peak, counted)
        closes = tl.where(decides & ((compared > threshold) | (compared == float("inf"))), float("inf"), float("-inf"))
        _, latch = tl.associative_scan((begins.to(tl.int32), closes), 0, _highest_since_beginning)

        in_turn = tl.where(decides, tl.where(offsets == 0, peak, smoothed), in_turn)
        peak = tl.where(decides, latch, peak)
        tl.store(states_ptr + 3 * tokens, smoothed, mask=in_range)
        tl.store(states_ptr + 3 * tokens + 1, in_turn, mask=in_range)
        tl.store(states_ptr + 3 * tokens + 2, peak, mask=in_range)
        tl.store(engaged_ptr + tokens, peak == float("inf"), mask=in_range)
        last_smoothed = tl.sum(tl.where(places == TOKENS - 1, smoothed, 0.0))
        last_in_turn = tl.max(tl.where(places == TOKENS - 1, in_turn, float("-inf")))
        last_peak = tl.max(tl.where(places == TOKENS - 1, peak, float("-inf")))


@triton.jit(do_not_specialize=["n_tokens"])  # type: ignore[untyped-decorator]
def route_kernel(
    hidden_ptr: tl.tensor,
    router_ptr: tl.tensor,
    engaged_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    n_tokens: tl.tensor,
    hidden: tl.tensor,
    N_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLICES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The router's logits and their top K. A tile with no engaged token reads neither the tokens nor the router."""
    tokens = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
    in_range = tokens < n_tokens
    engaged = tl.load(engaged_ptr + tokens, mask=in_range, other=0) != 0
    columns = tl.arange(0, COLUMNS)[None, :]
    is_expert = (columns > 0) & (columns < N_EXPERTS)
    logits = tl.zeros((TOKENS, COLUMNS), tl.float32)
    if tl.max(engaged.to(tl.int32)) > 0:
        each, is_read = tokens[:, None], engaged[:, None]
        logits = narrow_product(hidden_ptr, each, is_read, router_ptr, columns, is_expert, hidden, SLICES, DEPTH)
    logits = tl.where(is_expert, logits, float("-inf"))
    store_top_k(logits, 1.0, engaged, tokens, in_range, weights_ptr, experts_ptr, N_EXPERTS, TOP_K)


@torch.library.custom_op("upsafe::latch", mutates_args=("states", "engaged"))
def _latch(
    hidden: Tensor,
    gate: Sequence[Tensor],
    tokens: Sequence[Tensor],
    thresholds: Tensor,
    smoothing: float,
    reads_prompt: bool,
    window: int,
    states: Tensor,
    engaged: Tensor,
) -> None:
    """Writes the first rows of `states` and `engaged`. The tensors of `tokens` may be longer than `hidden` too."""
    (n_tokens, width), n_units, (offsets, tau, *_) = hidden.shape, len(gate[0]), tokens
    grid = triton.cdiv(n_tokens, narrow.TOKENS), triton.cdiv(n_units, narrow.ROWS)
    parts = thresholds.new_empty(grid[1], 2, n_tokens)
    levels = len(thresholds), level_scale(len(thresholds)), window
    launch(
        score_kernel,
        grid,
        *(hidden.contiguous(), *gate, offsets, tau, thresholds, parts),
        *(n_tokens, n_units, width, *levels, narrow.TOKENS, narrow.ROWS),
        **narrow_sizes(gate[0].element_size()),
    )
    sizes = n_tokens, len(parts), *levels, int(reads_prompt), float(smoothing), _LATCHED_AT_ONCE
    launch(latch_kernel, (1,), parts, *tokens, thresholds, states, engaged, *sizes, **OPTIONS)


@torch.library.custom_op("upsafe::route_engaged", mutates_args=())
def _route(hidden: Tensor, top_k: int, router: Tensor, engaged: Tensor) -> tuple[Tensor, Tensor]:
    weights, experts = empty_route(hidden, top_k)
    columns = max(narrow.ROWS, triton.next_power_of_2(len(router)))
    launch(
        route_kernel,
        (triton.cdiv(len(hidden), narrow.TOKENS),),
        *(hidden.contiguous(), router.contiguous(), engaged.contiguous(), weights, experts),
        *(*hidden.shape, len(router), top_k, narrow.TOKENS, columns),
        **narrow_sizes(router.element_size(), columns),
    )
    return weights, experts


_route.register_fake(lambda hidden, top_k, *_: tuple(empty_route(hidden, top_k)))


def gate_states(hidden: Tensor, gate: Gate, tokens: Tokens, thresholds: Tensor, rule: LatchRule) -> Tensor:
    offsets, tau, begins, carry, boundaries = tokens
    flat = [each.contiguous() for each in (offsets.int(), tau.float(), begins, carry, boundaries)]
    states, engaged = carry.new_empty(carry.shape), begins.new_empty(begins.shape)
    matrices = [each.contiguous() for each in gate.weights().values()]
    _latch(hidden.flatten(0, -2), matrices, flat, thresholds.contiguous(), *rule, states, engaged)
    return states


def route_engaged(hidden: Tensor, router: Tensor, engaged: Tensor, k: int) -> Route:
    return Route(*_route(hidden, k, router, engaged))


IN_TRITON = Operations(gate_states, route_engaged)


def _whole_routing(operations: Operations) -> Any:
    """Both steps as one function of tensors and a routing, which is the form that a build checks."""

    def route(hidden: Tensor, router: Tensor, thresholds: Tensor, *others: Any) -> Route:
        gate, tokens, routing = Gate(0, *others[:3]), Tokens(*others[3:-1]), others[-1]
        engaged = is_engaged(operations.gate_states(hidden, gate, tokens, thresholds, routing.rule))
        return operations.route_engaged(hidden, router, engaged, routing.top_k)

    return staticmethod(route)


class LatchTokens(StatefulTokens):
    fresh_state, score_column = FRESH_STATE, TURN_PEAK


class LatchRouter(Router):
    kernel, reference = _whole_routing(IN_TRITON), _whole_routing(Operations())
    tokens_class = LatchTokens

    def __init__(
        self, routing: SafeStartRouting, layer: int, layers: Sequence[int], weights: Weights, tokens: LatchTokens
    ) -> None:
        super().__init__(routing, layer, layers, weights, tokens)
        # The gate decides for every layer.
        self.has_gate = layer == min(layers)
        if self.has_gate:
            gate = Gate.of(layer, weights, tokens.tau.device)
            self.hidden_weight, self.hidden_bias, self.output_weight = map(constant, gate.weights().values())
            self.thresholds = constant(weights[THRESHOLDS].to(tokens.tau))

    def forward(self, hidden: Tensor) -> Route:
        tokens = self.tokens
        if self.has_gate:
            gate = [self.hidden_weight, self.hidden_bias, self.output_weight]
            given = [tokens.offsets, tokens.tau, tokens.begins, tokens.carry, tokens.boundaries]
            _latch(hidden, gate, given, self.thresholds, *self.routing.rule, tokens.states, tokens.engaged)
        return route_engaged(hidden, self.matrix, tokens.engaged, self.routing.top_k)

    @staticmethod
    def variants(top_k: int) -> dict[str, Routing]:
        return {"safestart": SafeStartRouting(top_k)}

    @staticmethod
    def cases(routing: SafeStartRouting, n_experts: int) -> Iterator[tuple[Any, ...]]:
        return routing_cases(routing, n_experts)

    @staticmethod
    def random_weights(hidden: int) -> dict[str, Tensor]:
        return random_gate(hidden)


ROUTER = LatchRouter
