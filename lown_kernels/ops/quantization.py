"""`quantize_rows`: checks, registration and dispatch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lown_kernels import extension
from lown_kernels.arguments import ACTIVATIONS, check_rows, is_traced, library
from lown_kernels.backends import resolve_backend, triton_kernels
from lown_kernels.gradients import refusing_gradient, without_gradient
from lown_kernels.recipes import MAX_WIDTH, RECIPES, QuantizedRows, Rows
from lown_kernels.reference import quantization as reference


def quantize_rows(rows: Tensor, recipe: str = "w8a8", backend: str | None = None) -> QuantizedRows:
    """Quantise each row to 8 bits, with a scale of its own.

    Every backend gives the same bits, whatever rows are beside it. It has no gradient.

    Args:
        rows: [..., width] in float32, float16 or bfloat16, with any strides.
        recipe: "w8a8" pads a row with zeros to a multiple of 64 columns, rotates each group of 64
            by a Hadamard matrix, and rounds to int8. Give both a layer's input and its weight to
            it, since the two rotations cancel in `w8a8_matmul`. "fp8" rounds the row as it is to
            float8_e4m3fn, for `torch._scaled_mm`.
        backend: "triton", "cpp" or "reference". By default the rows' device chooses.

    Returns:
        The values, of shape [..., padded width], and the float32 scales, of shape [...]. A row
        that holds NaN or infinity gets zeros and a scale of NaN, so that any matmul gives NaN.

    Example:
        >>> values, scales = quantize_rows(torch.tensor([[1016.0, 0.0, 0.0]]))
        >>> values.shape, values[0, :4].tolist(), scales.tolist()
        (torch.Size([1, 64]), [127, 127, 127, -127], [1.0])
    """
    if is_traced(rows):
        _check(rows, recipe)
        quantized = QuantizedRows(*torch.ops.lown.quantize_rows(rows.detach(), recipe, backend))
    else:
        quantized = _run(rows, recipe, backend)
    return without_gradient("quantize_rows", quantized, rows)


def check_recipe(name: str, recipe: object) -> None:
    if not isinstance(recipe, str) or recipe not in RECIPES:
        raise ValueError(f"{name} must be {' or '.join(map(repr, RECIPES))}, not {recipe!r}")


def as_tensors(rows: Rows) -> list[Tensor]:
    """Return an op's result as a registered op must: the rows, or their values and scales."""
    return [rows] if isinstance(rows, Tensor) else list(rows)


def from_tensors(tensors: Sequence[Tensor]) -> Rows:
    """Undo `as_tensors`."""
    return tensors[0] if len(tensors) == 1 else QuantizedRows(*tensors)


def _check(rows: Tensor, recipe: str) -> None:
    check_rows("rows", rows, ACTIVATIONS, MAX_WIDTH)
    check_recipe("recipe", recipe)


def _run(rows: Tensor, recipe: str, backend: str | None) -> QuantizedRows:
    _check(rows, recipe)
    backend = resolve_backend(backend, rows.device)
    if rows.numel() == 0:
        return _fake(rows, recipe, backend)
    if backend == "triton":
        return triton_kernels().quantize_rows(rows, recipe)
    if backend == "cpp" and recipe == "w8a8":
        quantized = _fake(rows, recipe, backend)
        extension.native.quantize_rows(rows.resolve_neg().reshape(-1, rows.shape[-1]), *quantized)
        return quantized
    return reference.quantize_rows(rows.detach(), recipe)


def _fake(rows: Tensor, recipe: str, backend: str | None) -> QuantizedRows:
    return RECIPES[recipe].empty_rows(rows, rows.shape[-1])


library.define("quantize_rows(Tensor rows, str recipe, str? backend) -> (Tensor, Tensor)")
library.impl("quantize_rows", refusing_gradient("quantize_rows", _run), "CompositeExplicitAutograd")
torch.library.register_fake("lown::quantize_rows", _fake, lib=library)
