"""`quantize_rows`, and the rounding that the norm and SwiGLU kernels end with.

A program holds whole rows in registers, since a row's scale depends on all of its columns.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lown_kernels.gpu.launching import ceil_div, jit, launch, readable_rows
from lown_kernels.recipes import GROUP_SIZE, RECIPES, QuantizedRows
from lown_kernels.sizes import next_power_of_2

GROUP = tl.constexpr(GROUP_SIZE)
LARGEST_INT8 = tl.constexpr(RECIPES["w8a8"].largest)
LARGEST_FLOAT8 = tl.constexpr(RECIPES["fp8"].largest)
SMALLEST_SCALE = tl.constexpr(torch.finfo(torch.float32).tiny)
EXPONENT_BITS = tl.constexpr(0x7F800000)  # which are all set in infinity and NaN
# Adding this rounds a small float32 to the nearest integer, and leaves that in its lowest bits.
ROUNDING_OFFSET = tl.constexpr(1.5 * 2**23)
# Narrow models put several rows in one program. At width 4,096 an H100's norm moves 2.8 TB/s.
_ELEMENTS_PER_PROGRAM = 4096


@triton.jit
def _swap_pairs(pairs: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Return the float32 tensor reversed along an axis of length 2."""
    # A pair's integer sum, less one of them, is exactly the other. It compiles to a move between
    # registers, as `tl.flip` does, and the interpreter runs it far faster.
    bits = pairs.to(tl.int32, bitcast=True)
    others = tl.sum(bits, AXIS, keep_dims=True) - bits
    # Triton 3.2's interpreter sums in 64 bits, which the first cast undoes. Compiled, it is free.
    return others.to(tl.uint32).to(tl.float32, bitcast=True)


@triton.jit
def _multiply_by_h4(rows: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """Multiply every four columns that are STRIDE apart by H4: a, b, c, d give (a+b) + (c-d)."""
    fours = tl.reshape(rows, (rows.numel // (4 * STRIDE), 2, 2, STRIDE))
    neighbours = _swap_pairs(fours, 2)
    mixed = (fours + neighbours) + _swap_pairs(fours - neighbours, 1)
    return tl.reshape(mixed, rows.shape)


@triton.jit
def _round_to_float8(values: tl.tensor) -> tl.tensor:
    """Return the nearest e4m3 values, as float32. The interpreter's conversion rounds wrongly."""
    powers_of_2 = (values.to(tl.int32, bitcast=True) & EXPONENT_BITS).to(tl.float32, bitcast=True)
    steps = tl.maximum(powers_of_2, 2**-6) * 2**-3  # the least normal value, and 3 bits of mantissa
    offsets = steps * ROUNDING_OFFSET
    return (values + offsets) - offsets


@triton.jit
def store_quantized(
    rows: tl.tensor, values_ptr: tl.tensor, scales_ptr: tl.tensor,
    row: tl.tensor, is_row: tl.tensor, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Round [BLOCK_M, BLOCK_N] rows, which are zero past WIDTH, by the recipe of the values' dtype.

    `row` and `is_row` are [BLOCK_M, 1].
    """
    IS_INT8: tl.constexpr = values_ptr.dtype.element_ty == tl.int8
    PADDED_WIDTH: tl.constexpr = (WIDTH + GROUP - 1) // GROUP * GROUP if IS_INT8 else WIDTH
    rows = rows.to(tl.float32)

    # 1. Rotate each group of 64 columns, which spreads an outlier over its group.
    if IS_INT8:
        rows = _multiply_by_h4(rows, 1)
        rows = _multiply_by_h4(rows, 4)
        rows = _multiply_by_h4(rows, 16) * 0.125

    # 2. Find each row's scale. Magnitudes are compared as bits, since `tl.max` would skip a NaN.
    magnitude_bits = tl.max(rows.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True)
    is_finite = magnitude_bits < EXPONENT_BITS
    magnitudes = magnitude_bits.to(tl.float32, bitcast=True)
    scales = tl.div_rn(magnitudes, LARGEST_INT8 if IS_INT8 else LARGEST_FLOAT8)
    tl.store(scales_ptr + row, tl.where(is_finite, scales, float("nan")), is_row)

    # 3. Round.
    factors = tl.div_rn(1.0, tl.maximum(scales, tl.full((1, 1), SMALLEST_SCALE, tl.float32)))
    scaled = tl.where(is_finite, rows * factors, 0.0)
    if IS_INT8:
        values = (scaled + ROUNDING_OFFSET).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        values = _round_to_float8(scaled).to(values_ptr.dtype.element_ty)
    column = tl.arange(0, rows.shape[1])[None, :]
    tl.store(values_ptr + row * PADDED_WIDTH + column, values, is_row & (column < PADDED_WIDTH))


@jit("rows_ptr", "row_stride", "values_ptr")
def quantize_rows_kernel(
    rows_ptr: tl.tensor, row_stride: tl.tensor,
    values_ptr: tl.tensor, scales_ptr: tl.tensor, num_rows: tl.tensor,
    WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.arange(0, BLOCK_N)[None, :]
    is_row = row < num_rows
    rows = tl.load(rows_ptr + row * row_stride + column, is_row & (column < WIDTH), other=0.0)
    store_quantized(rows, values_ptr, scales_ptr, row, is_row, WIDTH)


def whole_row_options(width: int) -> dict[str, Any]:
    """Return the compile-time arguments of a kernel whose programs each hold whole rows."""
    block_n = max(next_power_of_2(width), GROUP_SIZE)
    return {
        "WIDTH": width,
        "BLOCK_M": max(_ELEMENTS_PER_PROGRAM // block_n, 1),
        "BLOCK_N": block_n,
        "num_warps": 8 if block_n <= 8192 else 16,
        # A fused multiply and add would round once where the other backends round twice.
        "enable_fp_fusion": False,
    }


def quantize_rows(rows: Tensor, recipe_name: str) -> QuantizedRows:
    width = rows.shape[-1]
    quantized = RECIPES[recipe_name].empty_rows(rows, width)
    rows = readable_rows(rows.reshape(-1, width))
    num_rows = len(rows)
    options = whole_row_options(width)
    launch(
        quantize_rows_kernel, (ceil_div(num_rows, options["BLOCK_M"]),), rows.device,
        rows, rows.stride(0), *quantized, num_rows, **options,
    )  # fmt: skip
    return quantized
