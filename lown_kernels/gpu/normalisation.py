"""`add_rms_norm`: the residual sum and its norm, reading and writing each row once."""

import triton.language as tl
from torch import Tensor

from lown_kernels.gpu.launching import ceil_div, contiguous, jit, launch
from lown_kernels.gpu.quantization import store_quantized, whole_row_options
from lown_kernels.recipes import Rows, empty_result


@jit("hidden_ptr", "update_ptr", "weight_ptr", "residual_ptr", "normed_ptr")
def add_rms_norm_kernel(
    hidden_ptr: tl.tensor, update_ptr: tl.tensor, weight_ptr: tl.tensor, residual_ptr: tl.tensor,
    normed_ptr: tl.tensor, scales_ptr: tl.tensor, num_rows: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Add and norm a few whole rows. Given a pointer for scales, quantise the norm."""
    dtype = hidden_ptr.dtype.element_ty
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.arange(0, BLOCK_N)[None, :]
    is_row = row < num_rows
    inside = is_row & (column < WIDTH)
    offsets = row * WIDTH + column
    weight = tl.load(weight_ptr + column, column < WIDTH, other=0.0).to(tl.float32)

    # 1. Add the update.
    hidden = tl.load(hidden_ptr + offsets, inside, other=0.0).to(tl.float32)
    if update_ptr is not None:
        hidden += tl.load(update_ptr + offsets, inside, other=0.0).to(tl.float32)
        # The models norm the sum as it is stored, so round it first.
        rounded = hidden.to(dtype)
        tl.store(residual_ptr + offsets, rounded, inside)
        hidden = rounded.to(tl.float32)

    # 2. Norm the sum.
    mean_square = tl.sum(hidden * hidden, 1)[:, None] / WIDTH
    normed = (hidden * tl.rsqrt(mean_square + eps) * weight).to(dtype)
    if scales_ptr is None:
        tl.store(normed_ptr + offsets, normed, inside)
    else:
        store_quantized(normed, normed_ptr, scales_ptr, row, is_row, WIDTH)


def add_rms_norm(
    hidden: Tensor, update: Tensor | None, weight: Tensor, eps: float, quantize: str | None = None
) -> tuple[Tensor, Rows]:
    hidden_size = hidden.shape[-1]
    num_rows = hidden.numel() // hidden_size
    residual = hidden if update is None else hidden.new_empty(hidden.shape)
    normed = empty_result(hidden, hidden_size, quantize)
    normed_and_scales = (normed, None) if isinstance(normed, Tensor) else normed
    options = whole_row_options(hidden_size)
    launch(
        add_rms_norm_kernel, (ceil_div(num_rows, options["BLOCK_M"]),), hidden.device,
        contiguous(hidden), None if update is None else contiguous(update), contiguous(weight),
        None if update is None else residual, *normed_and_scales, num_rows, float(eps), **options,
    )  # fmt: skip
    return residual, normed
