"""What the dials' routing kernels share: router logits, the top K, and routing inside a compiled graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from typing import Any, ClassVar

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from upsafe.kernels.launch import constant, launch
from upsafe.model.layer import Route
from upsafe.model.routing import Routing, Weights

_TOKENS, _ROWS, _DEPTH = 4, 4, 512
TOKENS_PER_PROGRAM = 128
# Numbers of tokens to check a routing kernel with: below, near and above a program's.
CHECKED_SIZES = (1, 127, 1001)
# A fused multiply-add rounds unlike the reference, which could settle a tie the other way.
OPTIONS = {"enable_fp_fusion": False}


@triton.jit  # type: ignore[untyped-decorator]
def store_top_k(
    scores: tl.tensor,
    temperature: tl.tensor,
    is_routed: tl.tensor,
    tokens: tl.tensor,
    in_range: tl.tensor,
    weights_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    N_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    """`scores` is a tile of tokens by columns, with −∞ in every column that may not be chosen."""
    columns = tl.arange(0, scores.shape[1])[None, :]
    highest = tl.max(scores, axis=1)
    weights = tl.zeros(scores.shape, tl.float32)
    experts = tl.zeros(scores.shape, tl.int32)
    for slot in tl.static_range(TOP_K):
        best = tl.max(scores, axis=1)
        # On a tie the lower expert wins, as in the reference.
        expert = tl.min(tl.where(scores == best[:, None], columns, N_EXPERTS - 1), axis=1)[:, None]
        weights = tl.where(columns == slot, tl.exp((best - highest) / temperature)[:, None], weights)
        experts = tl.where(columns == slot, expert, experts)
        scores = tl.where(columns == expert, float("-inf"), scores)

    slots = tokens[:, None] * TOP_K + columns
    is_slot = in_range[:, None] & (columns < TOP_K)
    weights = tl.where(is_routed[:, None], weights / tl.sum(weights, axis=1)[:, None], 0.0)
    tl.store(weights_ptr + slots, weights, mask=is_slot)
    tl.store(experts_ptr + slots, experts, mask=is_slot)


def empty_route(tokens: Tensor, top_k: int) -> Route:
    return Route(*(tokens.new_empty((tokens.shape[0], top_k), dtype=dtype) for dtype in (torch.float32, torch.int32)))


@triton.jit(do_not_specialize=["n_tokens", "n_rows"])  # type: ignore[untyped-decorator]
def logits_kernel(
    tokens_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    n_tokens: tl.tensor,
    n_rows: tl.tensor,
    hidden: tl.tensor,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tokens = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None, None]
    rows = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[None, :, None]
    products = tl.zeros((TOKENS, ROWS, DEPTH), tl.float32)
    for start in range(0, hidden, DEPTH):
        steps = (start + tl.arange(0, DEPTH))[None, None, :]
        values = tl.load(tokens_ptr + tokens * hidden + steps, mask=(tokens < n_tokens) & (steps < hidden), other=0.0)
        matrix = tl.load(matrix_ptr + rows * hidden + steps, mask=(rows < n_rows) & (steps < hidden), other=0.0)
        products += values.to(tl.float32) * matrix
    is_cell = (tokens < n_tokens) & (rows < n_rows)
    tl.store(logits_ptr + tokens * n_rows + rows, tl.sum(products, axis=2, keep_dims=True), mask=is_cell)


@torch.library.custom_op("upsafe::logits", mutates_args=())
def logits(tokens: Tensor, matrix: Tensor) -> Tensor:
    """`linear(tokens.float(), matrix)`, for a float32 matrix of a few rows."""
    result: Tensor = _empty_logits(tokens, matrix)
    grid = triton.cdiv(len(tokens), _TOKENS), triton.cdiv(len(matrix), _ROWS)
    tensors = tokens.contiguous(), matrix.contiguous(), result
    launch(logits_kernel, grid, *tensors, len(tokens), *matrix.shape, _TOKENS, _ROWS, _DEPTH, num_warps=8)
    return result


@logits.register_fake
def _empty_logits(tokens: Tensor, matrix: Tensor) -> Tensor:
    return matrix.new_empty(tokens.shape[0], matrix.shape[0])


class StepTokens(nn.Module):
    """What routing knows of each token of a step. A CUDA graph replays addresses, so these only change in place."""

    def __init__(self, max_tokens: int) -> None:
        super().__init__()
        self.tau = constant(torch.zeros(max_tokens, dtype=torch.float32))
        self.offsets = constant(torch.zeros(max_tokens, dtype=torch.int32))
        self.engaged = constant(torch.zeros(max_tokens, dtype=torch.bool))


class StatefulTokens(StepTokens):
    """For a router whose state passes from token to token. The engine keeps each token's state beside its KV."""

    # The state before a request's first token.
    fresh_state: ClassVar[tuple[float, ...]]
    # Where the state of a request's last prompt token holds its score.
    score_column: ClassVar[int]

    def __init__(self, max_tokens: int) -> None:
        super().__init__(max_tokens)
        fresh = torch.tensor(self.fresh_state, dtype=torch.float32).repeat(max_tokens, 1)
        # The engine writes these three. A token that `begins` goes on from its `carry`, and any other from the token
        # before it. So each request's first token of the step must begin.
        self.begins = constant(torch.ones(max_tokens, dtype=torch.bool))
        self.carry = constant(fresh)
        self.boundaries = constant(torch.zeros(max_tokens, dtype=torch.int8))
        # The router writes each token's state here.
        self.states = constant(fresh.clone())


class Router(nn.Module, ABC):
    """One layer's router under vLLM, which reads τ from `tokens`. A dial's `kernel.py` names its own as ROUTER.

    The class also tells `upsafe.kernels.build` what to compile and check.
    """

    # The dial's Triton kernel and its PyTorch reference. They take the same arguments: tensors, then the routing.
    kernel: ClassVar[Callable[..., Route]]
    reference: ClassVar[Callable[..., Route]]
    # A dial that passes more between its layers names a subclass.
    tokens_class: ClassVar[type[StepTokens]] = StepTokens

    def __init__(self, routing: Any, layer: int, layers: Sequence[int], weights: Weights, tokens: Any) -> None:
        super().__init__()
        self.routing, self.tokens = routing, tokens
        self.matrix = constant(weights[f"layers.{layer}.router"].to(tokens.tau))

    def logits(self, hidden: Tensor) -> Tensor:
        scores: Tensor = logits(hidden, self.matrix)
        return scores

    @abstractmethod
    def forward(self, hidden: Tensor) -> Route:
        """Route the step's tokens, and set `tokens.engaged` for those that go to the safety experts."""

    @staticmethod
    @abstractmethod
    def variants(top_k: int) -> dict[str, Routing]:
        """By name, a routing for each form that the kernel compiles to. The experts are built with the first."""

    @staticmethod
    @abstractmethod
    def cases(routing: Any, n_experts: int) -> Iterator[tuple[Any, ...]]:
        """Arguments on which the kernel must equal the reference."""

    @staticmethod
    def random_weights(hidden: int) -> dict[str, Tensor]:
        """Stand-ins for the weights that it reads besides the layer's router matrix."""
        return {}


def router_class(method: str) -> type[Router]:
    found: type[Router] = import_module(f"upsafe.dials.{method}.kernel").ROUTER
    return found


def route_shaped(logits: Tensor, top_k: int, *_: Any) -> tuple[Tensor, Tensor]:
    """What torch.compile traces in place of a routing kernel's custom op."""
    weights, experts = empty_route(logits, top_k)
    return weights, experts


def random_logits_and_tau(n_tokens: int, n_experts: int) -> tuple[Tensor, Tensor]:
    """Inputs for `Router.cases`, with ties, saturated logits and both ends of the dial."""
    generator = torch.Generator().manual_seed(n_tokens)
    logits = 2 * torch.randn(n_tokens, n_experts, generator=generator)
    logits[1::7] = 0
    logits[2::7] = logits[2::7].round()
    logits[3::7] = 30 * logits[3::7].sign()
    tau = 0.02 + 0.96 * torch.rand(n_tokens, generator=generator)
    for start, value in enumerate((0.0, 0.5, 1.0), 1):
        tau[start::5] = value
    return logits, tau
