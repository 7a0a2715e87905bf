"""`w8a8_matmul`: an int8 product on the integer tensor cores, with the scales in its epilogue."""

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
ROW_TILES_PER_BAND = tl.constexpr(8)


class Tile(NamedTuple):
    """The shape of one program. The sums are exact, so every tile gives the same bits."""

    rows: int
    outputs: int
    depth: int  # the columns that one `tl.dot` sums
    dots: int  # the calls of `tl.dot` in one step of the loop
    warps: int
    stages: int


# The tiles worth timing on each kind of card. The first of each serves until others are timed.
# With one `tl.dot` a step, Triton 3.9 repacks every byte on sm_80 to sm_89, and large tiles spill.
_TILES_IN_99_KIB = (
    Tile(rows=64, outputs=128, depth=64, dots=2, warps=4, stages=3),
    Tile(rows=32, outputs=32, depth=128, dots=2, warps=4, stages=4),
    Tile(rows=64, outputs=64, depth=64, dots=2, warps=4, stages=4),
    Tile(rows=128, outputs=128, depth=32, dots=2, warps=4, stages=4),
    Tile(rows=128, outputs=128, depth=64, dots=2, warps=4, stages=3),
    Tile(rows=128, outputs=256, depth=64, dots=2, warps=8, stages=3),
)
_TILES_IN_227_KIB = (
    Tile(rows=64, outputs=128, depth=128, dots=1, warps=4, stages=4),
    Tile(rows=32, outputs=32, depth=256, dots=1, warps=4, stages=4),
    Tile(rows=64, outputs=64, depth=256, dots=1, warps=4, stages=3),
    Tile(rows=128, outputs=128, depth=128, dots=1, warps=4, stages=3),
    Tile(rows=128, outputs=256, depth=128, dots=1, warps=8, stages=4),
    Tile(rows=256, outputs=128, depth=128, dots=1, warps=8, stages=4),
)
_AMD_TILES = (
    Tile(rows=64, outputs=128, depth=128, dots=1, warps=4, stages=2),
    Tile(rows=32, outputs=32, depth=256, dots=1, warps=4, stages=2),
    Tile(rows=128, outputs=128, depth=128, dots=1, warps=4, stages=2),
    Tile(rows=256, outputs=128, depth=128, dots=1, warps=8, stages=2),
)


def tiles_for(target: int | str | None) -> tuple[Tile, ...]:
    """Return the tiles that fit the shared memory of this `architecture`."""
    if isinstance(target, str):
        return _AMD_TILES
    return _TILES_IN_227_KIB if target in (90, 100, 103) else _TILES_IN_99_KIB


@jit(
    *("values_ptr", "values_stride", "weight_ptr", "weight_stride"),
    *("result_ptr", "result_stride", "num_outputs", "width"),
)
def w8a8_kernel(
    values_ptr: tl.tensor, values_stride: tl.tensor, scales_ptr: tl.tensor,
    weight_ptr: tl.tensor, weight_stride: tl.tensor, weight_scales_ptr: tl.tensor,
    bias_ptr: tl.tensor, bias_length: tl.tensor, result_ptr: tl.tensor, result_stride: tl.tensor,
    num_rows: tl.tensor, num_outputs: tl.tensor, width: tl.tensor,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, DOTS: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,
) -> None:  # fmt: skip
    """Compute one [ROWS, OUTPUTS] tile of the scaled product."""
    # 1. Find this program's tile. Programs go down a band of rows before they go across it.
    tiles_per_band = ROW_TILES_PER_BAND * tl.cdiv(num_outputs, OUTPUTS)
    band_start = tl.program_id(0) // tiles_per_band * ROW_TILES_PER_BAND
    band_height = tl.minimum(tl.cdiv(num_rows, ROWS) - band_start, ROW_TILES_PER_BAND)
    place_in_band = tl.program_id(0) % tiles_per_band
    first_row = (band_start + place_in_band % band_height) * ROWS
    first_output = place_in_band // band_height * OUTPUTS

    # 2. Sum in int32. A tile that overhangs an edge reads the last row again, so needs no mask.
    row_in_tile = tl.minimum(tl.arange(0, ROWS), num_rows - 1 - first_row)
    output_in_tile = tl.minimum(tl.arange(0, OUTPUTS), num_outputs - 1 - first_output)
    column = tl.arange(0, DEPTH)
    values_ptr += first_row.to(tl.int64) * values_stride
    weight_ptr += first_output.to(tl.int64) * weight_stride
    value_offsets = row_in_tile[:, None] * values_stride + column[None, :]
    weight_offsets = output_in_tile[None, :] * weight_stride + column[:, None]
    sums = tl.zeros((ROWS, OUTPUTS), tl.int32)
    for step_start in range(0, width, DOTS * DEPTH):
        for dot in tl.static_range(DOTS):
            start = step_start + dot * DEPTH
            if WHOLE_STEPS:
                values = tl.load(values_ptr + start + value_offsets)
                weights = tl.load(weight_ptr + start + weight_offsets)
            else:
                is_column = column < width - start
                values = tl.load(values_ptr + start + value_offsets, is_column[None, :], other=0)
                weights = tl.load(weight_ptr + start + weight_offsets, is_column[:, None], other=0)
            sums = tl.dot(values, weights, sums, out_dtype=tl.int32)

    # 3. Scale in float32, add the bias, and round once.
    row = first_row + tl.arange(0, ROWS)[:, None]
    output = first_output + tl.arange(0, OUTPUTS)[None, :]
    is_row = row < num_rows
    is_output = output < num_outputs
    result = sums.to(tl.float32) * tl.load(scales_ptr + row, is_row)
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
    """Fill `result`, which is [rows, outputs]."""
    if INTERPRETED and result.dtype == torch.bfloat16:  # to which the interpreter truncates
        widened = torch.empty_like(result, dtype=torch.float32)
        launch_w8a8(values, scales, weight_values, weight_scales, bias, widened, tile)
        result.copy_(widened)
        return
    values, weight_values = readable_rows(values), readable_rows(weight_values)
    num_rows, width = values.shape
    num_outputs = len(weight_values)
    # A missing bias is passed as one of length 0, so that one build serves layers with and without.
    bias_and_length = (result, 0) if bias is None else (contiguous(bias), num_outputs)
    programs = ceil_div(num_rows, tile.rows) * ceil_div(num_outputs, tile.outputs)
    launch(
        w8a8_kernel, (programs,), values.device,
        values, values.stride(0), contiguous(scales),
        weight_values, weight_values.stride(0), contiguous(weight_scales),
        *bias_and_length, result, result.stride(0),
        num_rows, num_outputs, loop_bound(width),
        ROWS=tile.rows, OUTPUTS=tile.outputs, DEPTH=tile.depth, DOTS=tile.dots,
        WHOLE_STEPS=width % (tile.dots * tile.depth) == 0,
        num_warps=tile.warps, num_stages=tile.stages, maxnreg=255,
        # A fused multiply and add would round once where the other backends round twice.
        enable_fp_fusion=False,
    )  # fmt: skip
