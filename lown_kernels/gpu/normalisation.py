"""`add_rms_norm`: the residual sum and its norm, reading and writing each row once."""

import torch
import triton.language as tl
from torch import Tensor

from lown_kernels.gpu.launching import ceil_div, jit, launch, next_power_of_2

# Narrow models put several rows in one program. At width 4,096 an H100 moves 2.8 TB/s.
_ELEMENTS_A_PROGRAM = 4096


@jit("hidden_ptr", "update_ptr", "weight_ptr", "sum_ptr", "normed_ptr")
def add_rms_norm_kernel(
    hidden_ptr: tl.tensor, update_ptr: tl.tensor, weight_ptr: tl.tensor,
    sum_ptr: tl.tensor, normed_ptr: tl.tensor, rows: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    offsets = row * WIDTH + column
    weight = tl.load(weight_ptr + column, column < WIDTH).to(tl.float32)

    hidden = tl.load(hidden_ptr + offsets, inside, other=0.0).to(tl.float32)
    if update_ptr is not None:
        hidden += tl.load(update_ptr + offsets, inside, other=0.0).to(tl.float32)
        # The models norm the sum as it is stored, so round it first.
        rounded = hidden.to(sum_ptr.dtype.element_ty)
        tl.store(sum_ptr + offsets, rounded, inside)
        hidden = rounded.to(tl.float32)

    mean_square = tl.sum(hidden * hidden, 1)[:, None] / WIDTH
    normed = hidden * tl.rsqrt(mean_square + eps) * weight
    tl.store(normed_ptr + offsets, normed.to(normed_ptr.dtype.element_ty), inside)


def add_rms_norm(
    hidden: Tensor, update: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """See the reference."""
    hidden = hidden.contiguous()
    rows, width = hidden.shape
    columns = next_power_of_2(width)
    rows_a_program = max(_ELEMENTS_A_PROGRAM // columns, 1)
    total = hidden if update is None else torch.empty_like(hidden)
    normed = torch.empty_like(hidden)
    launch(
        add_rms_norm_kernel, (ceil_div(rows, rows_a_program),), hidden.device,
        hidden, None if update is None else update.contiguous(), weight.contiguous(),
        total, normed, rows, float(eps),
        WIDTH=width, ROWS=rows_a_program, COLUMNS=columns, num_warps=8,
    )  # fmt: skip
    return total, normed
