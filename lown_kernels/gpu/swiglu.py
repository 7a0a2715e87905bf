"""`swiglu`: the gate's activation and its product, in one pass."""

import triton.language as tl
from torch import Tensor

from lown_kernels.gpu.launching import ceil_div, jit, launch, next_power_of_2

_ELEMENTS_A_PROGRAM = 2048  # on an H100, 1,024 is as fast, and 4,096 is slower on 168 rows


@jit("gate_up_ptr", "output_ptr")
def swiglu_kernel(
    gate_up_ptr: tl.tensor, output_ptr: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    TILES_ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    tile = tl.program_id(0)
    row = (tile // TILES_ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tile % TILES_ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    gate_ptrs = gate_up_ptr + row * (2 * WIDTH) + column
    gate = tl.load(gate_ptrs, inside, other=0.0).to(tl.float32)
    up = tl.load(gate_ptrs + WIDTH, inside, other=0.0).to(tl.float32)
    output = gate * tl.sigmoid(gate) * up
    tl.store(output_ptr + row * WIDTH + column, output.to(output_ptr.dtype.element_ty), inside)


def swiglu(gate_up: Tensor) -> Tensor:
    """See the reference."""
    rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    columns = min(next_power_of_2(width), _ELEMENTS_A_PROGRAM)
    rows_a_program = _ELEMENTS_A_PROGRAM // columns
    output = gate_up.new_empty((rows, width))
    programs = ceil_div(rows, rows_a_program) * ceil_div(width, columns)
    launch(
        swiglu_kernel, (programs,), gate_up.device, gate_up.contiguous(), output, rows,
        WIDTH=width, ROWS=rows_a_program, COLUMNS=columns, num_warps=4,
    )  # fmt: skip
    return output
