"""The product of tokens with a few rows of a matrix, as in a router, a gate or a low-rank factor."""

import triton
import triton.language as tl

# The smallest tile that `tl.dot` takes.
TOKENS = ROWS = 16
_WARPS = 8


@triton.jit  # type: ignore[untyped-decorator]
def narrow_product(
    tokens_ptr: tl.tensor,
    tokens: tl.tensor,
    is_token: tl.tensor,
    matrix_ptr: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    hidden: tl.tensor,
    SLICES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """A float32 tile of a column of `tokens` by a row of `rows`, computed in the matrix's type.

    So small a tile would keep one warp busy. Each warp therefore sums its own slice of the hidden axis.
    """
    slices = tl.arange(0, SLICES)[:, None, None] * DEPTH
    across, down = slices + tl.arange(0, DEPTH)[None, None, :], slices + tl.arange(0, DEPTH)[None, :, None]
    values_ptr, factor_ptr = tokens_ptr + tokens[None] * hidden + across, matrix_ptr + rows[None] * hidden + down
    products = tl.zeros((SLICES, tokens.shape[0], rows.shape[1]), tl.float32)
    for start in range(0, hidden, SLICES * DEPTH):
        values = tl.load(values_ptr + start, mask=is_token[None] & (start + across < hidden), other=0.0)
        factor = tl.load(factor_ptr + start, mask=is_row[None] & (start + down < hidden), other=0.0)
        # By default a float32 product keeps only 10 bits. Other types ignore the precision.
        products = tl.dot(values.to(factor.dtype), factor, products, input_precision="tf32x3")
    return tl.sum(products, axis=0)


def narrow_sizes(matrix_item_size: int, rows: int = ROWS) -> dict[str, int]:
    """The launch arguments of a kernel that calls `narrow_product`. They fit the shared memory of sm_86."""
    slices = max(1, _WARPS * ROWS // rows)
    return {"SLICES": slices, "DEPTH": 128 // matrix_item_size, "num_warps": _WARPS, "num_stages": 3}
