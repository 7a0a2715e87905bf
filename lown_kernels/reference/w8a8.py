"""The definition of `w8a8_matmul`."""

from collections.abc import Callable

import torch
from torch import Tensor

IntegerMatmul = Callable[[Tensor, Tensor], Tensor]
# A sum of 1,024 products of int8 values is at most 2**24, up to which float32 holds every integer.
_COLUMNS_EXACT_IN_FLOAT32 = 1024
# The int32 sums and their float32 copies exist for only this many outputs at a time.
_OUTPUTS_AT_ONCE = 2048


def matmul_in_float32(values: Tensor, weight_values: Tensor) -> Tensor:
    """Return the exact int32 matmul `values @ weight_values.T`, on any device."""
    shape = (len(values), len(weight_values))
    sums = values.new_zeros(shape, dtype=torch.int32)
    partial_sums = values.new_empty(shape, dtype=torch.float32)
    for start in range(0, values.shape[1], _COLUMNS_EXACT_IN_FLOAT32):
        columns = slice(start, start + _COLUMNS_EXACT_IN_FLOAT32)
        # With `out`, autocast leaves the matmul in float32.
        torch.mm(values[:, columns].float(), weight_values[:, columns].float().T, out=partial_sums)
        sums += partial_sums.int()
    return sums


def w8a8_matmul(
    values: Tensor,
    scales: Tensor,
    weight_values: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    result: Tensor,
    matmul: IntegerMatmul = matmul_in_float32,
) -> None:
    """Fill `result` with the scaled matmul of [rows, width] and [outputs, width] values."""
    for start in range(0, len(weight_values), _OUTPUTS_AT_ONCE):
        outputs = slice(start, start + _OUTPUTS_AT_ONCE)
        sums = matmul(values, weight_values[outputs]).float()
        sums *= scales[:, None]
        sums *= weight_scales[outputs]
        if bias is not None:
            sums += bias[outputs]
        result[:, outputs] = sums
