"""`add_rms_norm`: checks, registration and dispatch."""

import math
from typing import Any

import torch
from torch import Tensor

from lown_kernels.arguments import (
    ACTIVATIONS,
    check_rows,
    check_shape,
    check_tensor,
    is_traced,
    library,
)
from lown_kernels.backends import resolve_without_extension, triton_kernels
from lown_kernels.gradients import refusing_gradient, without_gradient
from lown_kernels.ops.quantization import as_tensors, check_recipe, from_tensors, quantize_rows
from lown_kernels.recipes import MAX_WIDTH, Rows, empty_result
from lown_kernels.reference import normalisation as reference


def add_rms_norm(
    hidden: Tensor,
    update: Tensor | None,
    weight: Tensor,
    eps: float,
    quantize: str | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Rows]:
    """Add an update to the residual stream, and take the RMSNorm of the sum.

    On Triton this is one launch, which reads and writes each row once. For a gradient, use the
    backend "reference".

    Args:
        hidden: [..., hidden_size] in float32, float16 or bfloat16.
        update: the same shape and dtype, or `None` to norm `hidden` as it is.
        weight: [hidden_size], in the same dtype.
        eps: added to the mean of the squares.
        quantize: a recipe of `quantize_rows`, to return the norm quantised by it.
        backend: "triton", "cpp" or "reference". By default the tensors' device chooses.

    Returns:
        The sum and its norm, each like `hidden`. With no update, the sum is `hidden` itself. With
        `quantize`, the norm is `QuantizedRows`.

    Example:
        >>> hidden, update = torch.tensor([[1.0, -3.0]]), torch.tensor([[2.0, 0.0]])
        >>> residual, normed = add_rms_norm(hidden, update, torch.tensor([1.0, 2.0]), 0.0)
        >>> residual.tolist(), normed.tolist()
        ([[3.0, -3.0]], [[1.0, -2.0]])
    """
    # The reference stays plain PyTorch under a compiler, which can then fuse it.
    if backend == "reference" or not is_traced(hidden):
        return _run(hidden, update, weight, eps, quantize, backend)
    _check(hidden, update, weight, eps, quantize)
    tensors = (hidden.detach(), None if update is None else update.detach(), weight.detach())
    outputs = torch.ops.lown.add_rms_norm(*tensors, eps, quantize, backend)
    residual = hidden if update is None else outputs[0]
    normed = from_tensors(outputs if update is None else outputs[1:])
    return _without_gradient(residual, normed, hidden, update, weight)


def _without_gradient(
    residual: Tensor, normed: Rows, hidden: Tensor, update: Tensor | None, weight: Tensor
) -> tuple[Tensor, Rows]:
    if update is not None:  # otherwise the sum is `hidden` itself
        residual = without_gradient("add_rms_norm", residual, hidden, update)
    return residual, without_gradient("add_rms_norm", normed, hidden, update, weight)


def _check(
    hidden: Tensor, update: Tensor | None, weight: Tensor, eps: float, quantize: str | None
) -> None:
    check_rows("hidden", hidden, ACTIVATIONS, MAX_WIDTH)
    if update is not None:
        check_tensor("update", update, (hidden.dtype,), hidden.device)
        check_shape("update", update, hidden.shape)
    check_tensor("weight", weight, (hidden.dtype,), hidden.device)
    check_shape("weight", weight, hidden.shape[-1:])
    if not isinstance(eps, (float, int)) or not 0 <= eps < math.inf:
        raise ValueError(f"eps must be a finite number, at least 0, not {eps!r}")
    if quantize is not None:
        check_recipe("quantize", quantize)


def _run(
    hidden: Tensor,
    update: Tensor | None,
    weight: Tensor,
    eps: float,
    quantize: str | None,
    backend: str | None,
) -> tuple[Tensor, Rows]:
    _check(hidden, update, weight, eps, quantize)
    if resolve_without_extension(backend, hidden.device) == "triton" and hidden.numel():
        residual, normed = triton_kernels().add_rms_norm(hidden, update, weight, eps, quantize)
        return _without_gradient(residual, normed, hidden, update, weight)
    residual, normed = reference.add_rms_norm(hidden, update, weight, eps)
    return residual, normed if quantize is None else quantize_rows(normed, quantize, backend)


def _registered(hidden: Tensor, update: Tensor | None, *options: Any) -> list[Tensor]:
    """Return the sum only if there is an update, since a registered op may return no input."""
    residual, normed = _run(hidden, update, *options)
    outputs = as_tensors(normed) if update is None else [residual, *as_tensors(normed)]
    return [output.contiguous() for output in outputs]


def _fake(
    hidden: Tensor,
    update: Tensor | None,
    weight: Tensor,
    eps: float,
    quantize: str | None,
    backend: str | None,
) -> list[Tensor]:
    normed = as_tensors(empty_result(hidden, hidden.shape[-1], quantize))
    return normed if update is None else [hidden.new_empty(hidden.shape), *normed]


library.define(
    "add_rms_norm(Tensor hidden, Tensor? update, Tensor weight, float eps, str? quantize, "
    "str? backend) -> Tensor[]"
)
library.impl(
    "add_rms_norm", refusing_gradient("add_rms_norm", _registered), "CompositeExplicitAutograd"
)
torch.library.register_fake("lown::add_rms_norm", _fake, lib=library)
