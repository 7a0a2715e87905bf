"""`w8a8_matmul`: int8 matmuls on the integer tensor cores, which share one scaling epilogue."""

from functools import partial
from typing import Any, Final, Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lown_kernels.gpu.launching import (
    HAS_DESCRIPTORS,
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
# Descriptors and cuBLASLt both need each row to start at a multiple of this many bytes.
_ALIGNMENT = 16
# `torch._int_mm` refuses fewer rows. Its int32 sums exist for at most the larger number at a time.
_MIN_INT_MM_ROWS = 17
_MAX_INT_MM_ROWS = 4096


class Tile(NamedTuple):
    """The shape of one program. The sums are exact, so every tile gives the same bits."""

    block_m: int  # rows
    block_n: int  # output features
    block_k: int  # the columns that one `tl.dot` sums
    dots: int  # the calls of `tl.dot` in one step of the loop
    num_warps: int
    num_stages: int
    descriptors: bool = False  # it loads through tensor descriptors (TMA), and not pointers

    def __str__(self) -> str:
        kind = "TMA tile" if self.descriptors else "tile"
        return f"{kind} {self.block_m}x{self.block_n}x{self.dots * self.block_k}"


INT_MM: Final = "torch._int_mm"
Candidate = Tile | Literal["torch._int_mm"]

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
_descriptor_tile = partial(Tile, dots=1, descriptors=True)
_DESCRIPTOR_TILES_IN_99_KIB = (
    _descriptor_tile(block_m=128, block_n=128, block_k=64, num_warps=4, num_stages=4),
    _descriptor_tile(block_m=128, block_n=256, block_k=64, num_warps=8, num_stages=3),
)
# On sm_90 Triton waits after every int8 `tl.dot`. The first tile hides that behind a second
# program on its multiprocessor, and the second tile waits half as often.
_DESCRIPTOR_TILES_IN_227_KIB = (
    _descriptor_tile(block_m=128, block_n=128, block_k=128, num_warps=4, num_stages=3),
    _descriptor_tile(block_m=128, block_n=128, block_k=256, num_warps=8, num_stages=3),
    _descriptor_tile(block_m=128, block_n=256, block_k=128, num_warps=8, num_stages=4),
)


def candidates_for(target: int | str | None) -> tuple[Candidate, ...]:
    """Return the ways to multiply that fit this `architecture`, the safest first."""
    if isinstance(target, str):
        return (*_AMD_TILES, INT_MM)
    has_227_kib = target in (90, 100, 103)
    tiles = _TILES_IN_227_KIB if has_227_kib else _TILES_IN_99_KIB
    if target is None or target < 90 or not HAS_DESCRIPTORS:
        return (*tiles, INT_MM)
    descriptor_tiles = _DESCRIPTOR_TILES_IN_227_KIB if has_227_kib else _DESCRIPTOR_TILES_IN_99_KIB
    return (*tiles, INT_MM, *descriptor_tiles)


@triton.jit
def _find_tile(
    M: tl.tensor, N: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's first row and output. Programs go down a group of rows, then across."""
    tiles_per_group = GROUP_M * tl.cdiv(N, BLOCK_N)
    group_start = tl.program_id(0) // tiles_per_group * GROUP_M
    group_height = tl.minimum(tl.cdiv(M, BLOCK_M) - group_start, GROUP_M)
    place_in_group = tl.program_id(0) % tiles_per_group
    first_row = (group_start + place_in_group % group_height) * BLOCK_M
    return first_row, place_in_group // group_height * BLOCK_N


@triton.jit
def _scale_and_store(
    acc: tl.tensor, first_row: tl.tensor, first_output: tl.tensor,
    scales_ptr: tl.tensor, weight_scales_ptr: tl.tensor, bias_ptr: tl.tensor,
    bias_length: tl.tensor, result_ptr: tl.tensor, result_stride: tl.tensor,
    M: tl.tensor, N: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Scale a tile of sums in float32, add the bias, and round once."""
    row = first_row + tl.arange(0, BLOCK_M)[:, None]
    output = first_output + tl.arange(0, BLOCK_N)[None, :]
    is_row = row < M
    is_output = output < N
    result = acc.to(tl.float32) * tl.load(scales_ptr + row, is_row)
    result *= tl.load(weight_scales_ptr + output, is_output)
    result += tl.load(bias_ptr + output, output < bias_length, other=0.0).to(tl.float32)
    result_ptrs = result_ptr + row.to(tl.int64) * result_stride + output
    tl.store(result_ptrs, result.to(result_ptr.dtype.element_ty), is_row & is_output)


@jit(
    *("values_ptr", "values_stride", "weight_ptr", "weight_stride"),
    *("result_ptr", "result_stride", "N", "K"),
)
def w8a8_kernel(
    values_ptr: tl.tensor, values_stride: tl.tensor,
    weight_ptr: tl.tensor, weight_stride: tl.tensor, K: tl.tensor,
    scales_ptr: tl.tensor, weight_scales_ptr: tl.tensor, bias_ptr: tl.tensor,
    bias_length: tl.tensor, result_ptr: tl.tensor, result_stride: tl.tensor,
    M: tl.tensor, N: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, DOTS: tl.constexpr,
    EVEN_K: tl.constexpr,
) -> None:  # fmt: skip
    """Compute one [BLOCK_M, BLOCK_N] tile of the scaled matmul."""
    first_row, first_output = _find_tile(M, N, BLOCK_M, BLOCK_N)
    # A tile that overhangs an edge reads the last row again, so needs no mask.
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
    _scale_and_store(
        acc, first_row, first_output, scales_ptr, weight_scales_ptr, bias_ptr, bias_length,
        result_ptr, result_stride, M, N, BLOCK_M, BLOCK_N,
    )  # fmt: skip


@jit("values_descriptor", "weight_descriptor", "result_ptr", "result_stride", "N", "K")
def w8a8_descriptor_kernel(
    values_descriptor: tl.tensor, weight_descriptor: tl.tensor, K: tl.tensor,
    scales_ptr: tl.tensor, weight_scales_ptr: tl.tensor, bias_ptr: tl.tensor,
    bias_length: tl.tensor, result_ptr: tl.tensor, result_stride: tl.tensor,
    M: tl.tensor, N: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the same tile with two copies a step. A descriptor reads zeros past an edge."""
    first_row, first_output = _find_tile(M, N, BLOCK_M, BLOCK_N)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    for start in range(0, K, BLOCK_K):
        values = values_descriptor.load([first_row, start])
        weights = weight_descriptor.load([first_output, start])
        acc = tl.dot(values, tl.trans(weights), acc, out_dtype=tl.int32)
    _scale_and_store(
        acc, first_row, first_output, scales_ptr, weight_scales_ptr, bias_ptr, bias_length,
        result_ptr, result_stride, M, N, BLOCK_M, BLOCK_N,
    )  # fmt: skip


@jit("sums_ptr", "sums_stride", "result_ptr", "result_stride", "N")
def w8a8_epilogue_kernel(
    sums_ptr: tl.tensor, sums_stride: tl.tensor,
    scales_ptr: tl.tensor, weight_scales_ptr: tl.tensor, bias_ptr: tl.tensor,
    bias_length: tl.tensor, result_ptr: tl.tensor, result_stride: tl.tensor,
    M: tl.tensor, N: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Finish one tile of the int32 sums that `torch._int_mm` wrote."""
    first_row, first_output = _find_tile(M, N, BLOCK_M, BLOCK_N)
    row = first_row + tl.arange(0, BLOCK_M)[:, None]
    output = first_output + tl.arange(0, BLOCK_N)[None, :]
    acc = tl.load(sums_ptr + row.to(tl.int64) * sums_stride + output, (row < M) & (output < N))
    _scale_and_store(
        acc, first_row, first_output, scales_ptr, weight_scales_ptr, bias_ptr, bias_length,
        result_ptr, result_stride, M, N, BLOCK_M, BLOCK_N,
    )  # fmt: skip


def launch_w8a8(
    values: Tensor,
    scales: Tensor,
    weight_values: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    result: Tensor,
    candidate: Candidate,
) -> None:
    """Fill `result`, which is [M, N], from [M, K] values and an [N, K] weight."""
    if INTERPRETED and result.dtype == torch.bfloat16:  # to which the interpreter truncates
        widened = torch.empty_like(result, dtype=torch.float32)
        launch_w8a8(values, scales, weight_values, weight_scales, bias, widened, candidate)
        result.copy_(widened)
        return
    if not isinstance(candidate, Tile):
        _launch_int_mm(values, scales, weight_values, weight_scales, bias, result)
        return

    tile = candidate
    K = values.shape[1]
    inputs: tuple
    if tile.descriptors:
        kernel, options = w8a8_descriptor_kernel, {}
        inputs = (
            _descriptor(values, [tile.block_m, tile.block_k]),
            _descriptor(weight_values, [tile.block_n, tile.block_k]),
        )
    else:
        kernel = w8a8_kernel
        options = {"DOTS": tile.dots, "EVEN_K": K % (tile.dots * tile.block_k) == 0}
        values, weight_values = readable_rows(values), readable_rows(weight_values)
        inputs = (values, values.stride(0), weight_values, weight_values.stride(0))
    _launch_tiles(
        kernel, (*inputs, loop_bound(K)), scales, weight_scales, bias, result,
        BLOCK_M=tile.block_m, BLOCK_N=tile.block_n, BLOCK_K=tile.block_k, **options,
        num_warps=tile.num_warps, num_stages=tile.num_stages, maxnreg=255,
    )  # fmt: skip


def _launch_int_mm(
    values: Tensor,
    scales: Tensor,
    weight_values: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    result: Tensor,
) -> None:
    """Sum with torch's int8 matmul, which is cuBLASLt's, and do the rest in one more launch."""
    weight_values = _aligned(weight_values, _round_up(len(weight_values)))
    rows_at_once = ceil_div(len(values), ceil_div(len(values), _MAX_INT_MM_ROWS))
    for start in range(0, len(values), rows_at_once):
        rows = slice(start, start + rows_at_once)
        own_values = values[rows]
        own_values = _aligned(own_values, max(len(own_values), _MIN_INT_MM_ROWS))
        sums = torch._int_mm(own_values, weight_values.T)
        _launch_tiles(
            w8a8_epilogue_kernel, (sums, sums.stride(0)), scales[rows], weight_scales, bias,
            result[rows], BLOCK_M=16, BLOCK_N=256, num_warps=4,
        )  # fmt: skip
        del sums  # before the next are made


def _launch_tiles(
    kernel: Any,
    inputs: tuple,
    scales: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    result: Tensor,
    **options: Any,
) -> None:
    """Launch a program for each tile of `result`. The epilogue's arguments follow `inputs`."""
    M, N = result.shape
    # A missing bias is passed as one of length 0, so that one build serves layers with and without.
    bias_and_length = (result, 0) if bias is None else (contiguous(bias), N)
    programs = ceil_div(M, options["BLOCK_M"]) * ceil_div(N, options["BLOCK_N"])
    launch(
        kernel, (programs,), result.device,
        *inputs, contiguous(scales), contiguous(weight_scales),
        *bias_and_length, result, result.stride(0), M, N, **options,
        # A fused multiply and add would round once where the other backends round twice.
        enable_fp_fusion=False,
    )  # fmt: skip


def _descriptor(matrix: Tensor, block_shape: list[int]) -> Any:
    from triton.tools.tensor_descriptor import TensorDescriptor  # which an older Triton lacks

    return TensorDescriptor.from_tensor(_aligned(matrix, len(matrix)), block_shape)


def _aligned(matrix: Tensor, num_rows: int) -> Tensor:
    """Return the matrix with aligned rows, and with this many. Zeros pad it, and add to no sum."""
    width = _round_up(matrix.shape[1])
    is_packed = matrix.shape == (num_rows, width) and matrix.stride() == (width, 1)
    if is_packed and matrix.data_ptr() % _ALIGNMENT == 0 and not matrix.is_neg():
        return matrix
    padded = matrix.new_zeros(num_rows, width)
    padded[: len(matrix), : matrix.shape[1]] = matrix
    return padded


def _round_up(size: int) -> int:
    return ceil_div(size, _ALIGNMENT) * _ALIGNMENT
