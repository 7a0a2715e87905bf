"""`w8a8_matmul`: an int8 matmul on the integer tensor cores, with the scales in its epilogue."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from lown_kernels.gpu.launching import (
    INTERPRETED,
    ceil_div,
    contiguous,
    jit,
    launch,
    loop_bound,
    readable_rows,
)

# Programs that run together cover this many tiles of rows, so that the L2 cache serves both inputs.
GROUP_M = tl.constexpr(8)


class Tile(NamedTuple):
    """The shape of one program. The sums are exact, so every tile gives the same bits."""

    block_m: int  # rows
    block_n: int  # output features
    block_k: int  # the columns that one `tl.dot` sums
    dots: int  # the calls of `tl.dot` in one step of the loop
    num_warps: int
    num_stages: int


# The tiles worth timing on each kind of card. The first of each serves until others are timed.
# With one `tl.dot` a step, Triton 3.9 repacks every byte on sm_80 to sm_89, and large tiles spill.
_TILES_IN_99_KIB = (
    Tile(block_m=64, block_n=128, block_k=64, dots=2, num_warps=4, num_stages=3),
    Tile(block_m=32, block_n=32, block_k=128, dots=2, num_warps=4, num_stages=4),
    Tile(block_m=64, block_n=64, block_k=64, dots=2, num_warps=4, num_stages=4),
    Tile(block_m=128, block_n=128, block_k=32, dots=2, num_warps=4, num_stages=4),
    Tile(block_m=128, block_n=128, block_k=64, dots=2, num_warps=4, num_stages=3),
    Tile(block_m=128, block_n=256, block_k=64, dots=2, num_warps=8, num_stages=3),
)
_TILES_IN_227_KIB = (
    Tile(block_m=64, block_n=128, block_k=128, dots=1, num_warps=4, num_stages=4),
    Tile(block_m=32, block_n=32, block_k=256, dots=1, num_warps=4, num_stages=4),
    Tile(block_m=64, block_n=64, block_k=256, dots=1, num_warps=4, num_stages=3),
    Tile(block_m=128, block_n=128, block_k=128, dots=1, num_warps=4, num_stages=3),
    Tile(block_m=128, block_n=256, block_k=128, dots=1, num_warps=8, num_stages=4),
    Tile(block_m=256, block_n=128, block_k=128, dots=1, num_warps=8, num_stages=4),
)
_AMD_TILES = (
    Tile(block_m=64, block_n=128, block_k=128, dots=1, num_warps=4, num_stages=2),
    Tile(block_m=32, block_n=32, block_k=256, dots=1, num_warps=4, num_stages=2),
    Tile(block_m=128, block_n=128, block_k=128, dots=1, num_warps=4, num_stages=2),
    Tile(block_m=256, block_n=128, block_k=128, dots=1, num_warps=8, num_stages=2),
)


def tiles_for(target: int | str | None) -> tuple[Tile, ...]:
    """Return the tiles that fit the shared memory of this `architecture`."""
    if isinstance(target, str):
        return _AMD_TILES
    return _TILES_IN_227_KIB if target in (90, 100, 103) else _TILES_IN_99_KIB


@jit(
    *("values_ptr", "values_stride", "weight_ptr", "weight_stride"),
    *("result_ptr", "result_stride", "N", "K"),
)
def w8a8_kernel(
    values_ptr: tl.tensor, values_stride: tl.tensor, scales_ptr: tl.tensor,
    weight_ptr: tl.tensor, weight_stride: tl.tensor, weight_scales_ptr: tl.tensor,
    bias_ptr: tl.tensor, bias_length: tl.tensor, result_ptr: tl.tensor, result_stride: tl.tensor,
    M: tl.tensor, N: tl.tensor, K: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, DOTS: tl.constexpr,
    EVEN_K: tl.constexpr,
) -> None:  # fmt: skip
    """Compute one [BLOCK_M, BLOCK_N] tile of the scaled matmul."""
    # 1. Find this program's tile. Programs go down a group of rows before they go across it.
    tiles_per_group = GROUP_M * tl.cdiv(N, BLOCK_N)
    group_start = tl.program_id(0) // tiles_per_group * GROUP_M
    group_height = tl.minimum(tl.cdiv(M, BLOCK_M) - group_start, GROUP_M)
    place_in_group = tl.program_id(0) % tiles_per_group
    first_row = (group_start + place_in_group % group_height) * BLOCK_M
    first_output = place_in_group // group_height * BLOCK_N

    # 2. Sum in int32. A tile that overhangs an edge reads the last row again, so needs no mask.
    row_in_tile = tl.minimum(tl.arange(0, BLOCK_M), M - 1 - first_row)
    output_in_tile = tl.minimum(tl.arange(0, BLOCK_N), N - 1 - first_output)
    column = tl.arange(0, BLOCK_K)
    values_ptr += first_row.to(tl.int64) * values_stride
    weight_ptr += first_output.to(tl.int64) * weight_stride
    value_offsets = row_in_tile[:, None] * values_stride + column[None, :]
    weight_offsets = output_in_tile[None, :] * weight_stride + column[:, None]
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    for step_start in range(0, K, DOTS * BLOCK_K):
        for dot in tl.static_range(DOTS):
            start = step_start + dot * BLOCK_K
            if EVEN_K:
                values = tl.load(values_ptr + start + value_offsets)
                weights = tl.load(weight_ptr + start + weight_offsets)
            else:
                is_column = column < K - start
                values = tl.load(values_ptr + start + value_offsets, is_column[None, :], other=0)
                weights = tl.load(weight_ptr + start + weight_offsets, is_column[:, None], other=0)
            acc = tl.dot(values, weights, acc, out_dtype=tl.int32)

    # 3. Scale in float32, add the bias, and round once.
    row = first_row + tl.arange(0, BLOCK_M)[:, None]
    output = first_output + tl.arange(0, BLOCK_N)[None, :]
    is_row = row < M
    is_output = output < N
    result = acc.to(tl.float32) * tl.load(scales_ptr + row, is_row)
    result *= tl.load(weight_scales_ptr + output, is_output)
    result += tl.load(bias_ptr + output, output < bias_length, other=0.0).to(tl.float32)
    result_ptrs = result_ptr + row.to(tl.int64) * result_stride + output
    tl.store(result_ptrs, result.to(result_ptr.dtype.element_ty), is_row & is_output)


def launch_w8a8(
    values: Tensor,
    scales: Tensor,
    weight_values: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    result: Tensor,
    tile: Tile,
) -> None:
    """Fill `result`, which is [M, N], from [M, K] values and an [N, K] weight."""
    if INTERPRETED and result.dtype == torch.bfloat16:  # to which the interpreter truncates
        widened = torch.empty_like(result, dtype=torch.float32)
        launch_w8a8(values, scales, weight_values, weight_scales, bias, widened, tile)
        result.copy_(widened)
        return
    values, weight_values = readable_rows(values), readable_rows(weight_values)
    M, K = values.shape
    N = len(weight_values)
    # A missing bias is passed as one of length 0, so that one build serves layers with and without.
    bias_and_length = (result, 0) if bias is None else (contiguous(bias), N)
    programs = ceil_div(M, tile.block_m) * ceil_div(N, tile.block_n)
    launch(
        w8a8_kernel, (programs,), values.device,
        values, values.stride(0), contiguous(scales),
        weight_values, weight_values.stride(0), contiguous(weight_scales),
        *bias_and_length, result, result.stride(0),
        M, N, loop_bound(K),
        BLOCK_M=tile.block_m, BLOCK_N=tile.block_n, BLOCK_K=tile.block_k, DOTS=tile.dots,
        EVEN_K=K % (tile.dots * tile.block_k) == 0,
        num_warps=tile.num_warps, num_stages=tile.num_stages, maxnreg=255,
        # A fused multiply and add would round once where the other backends round twice.
        enable_fp_fusion=False,
    )  # fmt: skip
