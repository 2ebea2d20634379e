"""The router's and the gate's scores in float32, in one launch and with no float32 copy of the activations."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from upsafe.kernels.launch import launch

_TOKENS, _ROWS, _DEPTH = 4, 4, 512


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
