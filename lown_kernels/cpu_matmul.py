"""The fastest integer matmul that is exact on this processor."""

import functools

import torch
from torch import Tensor

from lown_kernels import extension
from lown_kernels.reference.w8a8 import IntegerMatmul, matmul_in_float32


def matmul_in_int8(values: Tensor, weight_values: Tensor) -> Tensor:
    """Return oneDNN's `values @ weight_values.T`, which is not exact on every processor."""
    # oneDNN tells a matrix's layout from its strides, and silently misreads an axis of 1 whose
    # stride is unusual. With one column, no strides can tell it that the weight is transposed.
    if values.shape[1] == 1:
        return matmul_in_float32(values, weight_values)
    return torch._int_mm(_row_major(values), _row_major(weight_values).T)


def _row_major(matrix: Tensor) -> Tensor:
    """Return the matrix with the strides (width, 1), which `contiguous` alone does not promise."""
    return matrix.contiguous().as_strided(matrix.shape, (matrix.shape[1], 1))


def cpu_matmul() -> IntegerMatmul:
    """Return the int8 matmul where it is fast and exact, and the float32 one elsewhere."""
    # Without oneDNN or VNNI, torch's int8 matmul is a plain loop, far slower than float32.
    is_fast = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled and has_vnni()
    return matmul_in_int8 if is_fast and _is_exact(matmul_in_int8) else matmul_in_float32


def cpu_paths() -> dict[str, str]:
    """Return what runs on this CPU: `predict`'s instruction set, and `w8a8_matmul`'s dtype."""
    return {
        "predict": extension.instruction_set,
        "w8a8_matmul": "int8" if cpu_matmul() is matmul_in_int8 else "float32",
    }


@functools.cache
def has_vnni() -> bool:
    """Return whether the processor has AVX-512's instructions for int8 matmuls."""
    return torch.cpu._is_vnni_supported()


@functools.cache
def _is_exact(matmul: IntegerMatmul) -> bool:
    """Try the largest values: held to older instructions, oneDNN silently saturates their sums."""
    signs = torch.tensor([1, -1] * 16, dtype=torch.int8, device="cpu")
    extremes = (127 * signs)[:, None].repeat(1, 256)
    return torch.equal(matmul(extremes, extremes), matmul_in_float32(extremes, extremes))
