"""`w8a8_matmul`: checks, registration and dispatch."""

from collections.abc import Iterable

import torch
from torch import Tensor

from lown_kernels.arguments import (
    ACTIVATIONS,
    check_dtype,
    check_rows,
    check_shape,
    check_tensor,
    integer,
    is_traced,
    library,
)
from lown_kernels.backends import gpu_to_tune, resolve_without_extension, triton_kernels
from lown_kernels.choices import Choice
from lown_kernels.cpu_matmul import cpu_matmul
from lown_kernels.gradients import refusing_gradient, without_gradient
from lown_kernels.recipes import MAX_WIDTH, RECIPES
from lown_kernels.reference import w8a8 as reference


def w8a8_matmul(
    values: Tensor,
    scales: Tensor,
    weight_values: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.float16,
    backend: str | None = None,
) -> Tensor:
    """Return `rows @ weight.T + bias`, from what `quantize_rows` made of the rows and the weight.

    The int32 sums are exact, so every backend gives the same bits, whatever rows are beside a row.
    On a GPU, the first matmul with a large weight calls `tune_w8a8`. It has no gradient.

    Args:
        values: int8 [..., width].
        scales: float32 [...].
        weight_values: int8 [out_features, width].
        weight_scales: float32 [out_features].
        bias: [out_features] in float32, float16 or bfloat16, or `None`.
        dtype: that of the result: float32, float16 or bfloat16.
        backend: "triton", "cpp" or "reference". By default the tensors' device chooses. "cpp" is
            oneDNN's int8 matmul on a processor with VNNI, and otherwise the reference.

    Returns:
        [..., out_features]. Each sum is scaled and given its bias in float32, then rounded once.

    Example:
        >>> from lown_kernels import quantize_rows
        >>> rows, weight = torch.tensor([[2.0, 0.0]]), torch.tensor([[3.0, 0.0], [0.0, 5.0]])
        >>> w8a8_matmul(*quantize_rows(rows), *quantize_rows(weight)).tolist()
        [[6.0, 0.0]]
    """
    tensors = (values, scales, weight_values, weight_scales, bias)
    if is_traced(values):
        _check(*tensors, dtype)
        detached = (None if tensor is None else tensor.detach() for tensor in tensors)
        result = torch.ops.lown.w8a8_matmul(*detached, dtype, backend)
    else:
        result = _run(*tensors, dtype, backend)
    return without_gradient("w8a8_matmul", result, scales, weight_scales, bias)


def tune_w8a8(
    weight_shapes: Iterable[tuple[int, int]],
    device: torch.device | str,
    dtype: torch.dtype = torch.float16,
) -> dict[int, float]:
    """Choose the fastest kernels for these weights on this GPU, and compare with dense matmuls.

    The timings are kept on disk, so each card makes them once. It warns if int8 is slower.

    Args:
        weight_shapes: each dense weight's (out_features, in_features).
        device: the GPU.
        dtype: that of the results, and of the dense matmuls.

    Returns:
        For each number of rows that was timed, how many times as fast as dense the matmuls are
        together. It is empty off a GPU, and if every weight is too small to be worth timing.
    """
    check_dtype(dtype)
    shapes = [_padded_shape(*shape) for shape in weight_shapes]
    gpu = gpu_to_tune(device)
    return triton_kernels().tune_w8a8(shapes, gpu, dtype) if gpu else {}


def w8a8_choices(
    weight_shape: tuple[int, int], device: torch.device | str, dtype: torch.dtype = torch.float16
) -> dict[int, Choice]:
    """Return what `tune_w8a8` chooses for one weight, by number of rows, and by what margin.

    Each choice is a named tuple: the kernel's `name`, the `runner_up`, and its `speedup` over that.
    """
    check_dtype(dtype)
    shape = _padded_shape(*weight_shape)
    gpu = gpu_to_tune(device)
    return triton_kernels().w8a8_choices(shape, gpu, dtype) if gpu else {}


def _padded_shape(out_features: int, in_features: int) -> tuple[int, int]:
    in_features = integer("in_features", in_features, 1, MAX_WIDTH)
    return integer("out_features", out_features, 1), RECIPES["w8a8"].padded_width(in_features)


def _check(
    values: Tensor,
    scales: Tensor,
    weight_values: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> None:
    """Refuse what a kernel could misread."""
    check_rows("values", values, (torch.int8,), MAX_WIDTH)
    device, width = values.device, values.shape[-1]
    check_tensor("scales", scales, (torch.float32,), device)
    check_shape("scales", scales, values.shape[:-1])
    check_tensor("weight_values", weight_values, (torch.int8,), device)
    if weight_values.dim() != 2 or weight_values.shape[1] != width:
        raise ValueError(
            f"weight_values must be [outputs, {width}], not {list(weight_values.shape)}"
        )
    check_tensor("weight_scales", weight_scales, (torch.float32,), device)
    check_shape("weight_scales", weight_scales, weight_values.shape[:1])
    if bias is not None:
        check_tensor("bias", bias, ACTIVATIONS, device)
        check_shape("bias", bias, weight_values.shape[:1])
    check_dtype(dtype)


def _run(
    values: Tensor,
    scales: Tensor,
    weight_values: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    backend: str | None,
) -> Tensor:
    _check(values, scales, weight_values, weight_scales, bias, dtype)
    backend = resolve_without_extension(backend, values.device)
    result = _fake(values, scales, weight_values, weight_scales, bias, dtype, backend)
    if result.numel() == 0:
        return result
    rows = values.reshape(-1, values.shape[-1])
    operands = (rows, scales.reshape(-1), weight_values, weight_scales, bias)
    result_rows = result.view(len(rows), -1)
    if backend == "triton":
        kernels = triton_kernels()
        candidate = kernels.choose_w8a8(len(rows), weight_values, dtype)
        kernels.launch_w8a8(*operands, result_rows, candidate)
    else:
        matmul = cpu_matmul() if backend == "cpp" else reference.matmul_in_float32
        with torch.no_grad():
            reference.w8a8_matmul(*operands, result_rows, matmul)
    return result


def _fake(
    values: Tensor,
    scales: Tensor,
    weight_values: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    backend: str | None,
) -> Tensor:
    return values.new_empty((*values.shape[:-1], weight_values.shape[0]), dtype=dtype)


library.define(
    "w8a8_matmul(Tensor values, Tensor scales, Tensor weight_values, Tensor weight_scales, "
    "Tensor? bias, ScalarType dtype, str? backend) -> Tensor"
)
library.impl("w8a8_matmul", refusing_gradient("w8a8_matmul", _run), "CompositeExplicitAutograd")
torch.library.register_fake("lown::w8a8_matmul", _fake, lib=library)
