"""`swiglu`: silu(gate) * up, in one pass."""

import triton.language as tl
from torch import Tensor

from lown_kernels.gpu.launching import ceil_div, contiguous, jit, launch
from lown_kernels.gpu.quantization import store_quantized, whole_row_options
from lown_kernels.recipes import Rows, empty_result
from lown_kernels.sizes import next_power_of_2

_ELEMENTS_PER_PROGRAM = 2048  # on an H100, 1,024 is as fast, and 4,096 is slower on 168 rows


@jit("gate_up_ptr", "output_ptr")
def swiglu_kernel(
    gate_up_ptr: tl.tensor, output_ptr: tl.tensor, scales_ptr: tl.tensor, num_rows: tl.tensor,
    WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Store silu(gate) * up for one tile. Given a pointer for scales, quantise it."""
    TILES_ACROSS: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    tile = tl.program_id(0)
    row = (tile // TILES_ACROSS).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tile % TILES_ACROSS * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    is_row = row < num_rows
    inside = is_row & (column < WIDTH)
    gate_ptrs = gate_up_ptr + row * (2 * WIDTH) + column
    gate = tl.load(gate_ptrs, inside, other=0.0).to(tl.float32)
    up = tl.load(gate_ptrs + WIDTH, inside, other=0.0).to(tl.float32)
    output = (gate * tl.sigmoid(gate) * up).to(gate_up_ptr.dtype.element_ty)
    if scales_ptr is None:
        tl.store(output_ptr + row * WIDTH + column, output, inside)
    else:
        store_quantized(output, output_ptr, scales_ptr, row, is_row, WIDTH)


def swiglu(gate_up: Tensor, quantize: str | None = None) -> Rows:
    intermediate_size = gate_up.shape[-1] // 2
    num_rows = gate_up.numel() // (2 * intermediate_size)
    output = empty_result(gate_up, intermediate_size, quantize)
    output_and_scales = (output, None) if isinstance(output, Tensor) else output
    if quantize is None:
        block_n = min(next_power_of_2(intermediate_size), _ELEMENTS_PER_PROGRAM)
        block_m = _ELEMENTS_PER_PROGRAM // block_n
        tile = {"BLOCK_M": block_m, "BLOCK_N": block_n}
        options = {"WIDTH": intermediate_size, **tile, "num_warps": 4}
    else:
        options = whole_row_options(intermediate_size)
    tiles_across = ceil_div(intermediate_size, options["BLOCK_N"])
    programs = ceil_div(num_rows, options["BLOCK_M"]) * tiles_across
    launch(
        swiglu_kernel, (programs,), gate_up.device,
        contiguous(gate_up), *output_and_scales, num_rows, **options,
    )  # fmt: skip
    return output
