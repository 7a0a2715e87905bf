"""`swiglu`: checks, registration and dispatch."""

import torch
from torch import Tensor

from lown_kernels.arguments import ACTIVATIONS, check_rows, is_traced, library
from lown_kernels.backends import resolve_without_extension, triton_kernels
from lown_kernels.gradients import refusing_gradient, without_gradient
from lown_kernels.ops.quantization import as_tensors, check_recipe, from_tensors, quantize_rows
from lown_kernels.recipes import MAX_WIDTH, Rows, empty_result
from lown_kernels.reference import swiglu as reference


def swiglu(gate_up: Tensor, quantize: str | None = None, backend: str | None = None) -> Rows:
    """Return silu(gate) * up, from the output of one matmul that computed both.

    On Triton this is one launch. For a gradient, use the backend "reference".

    Args:
        gate_up: [..., 2 * intermediate_size] in float32, float16 or bfloat16, with the gate first.
        quantize: a recipe of `quantize_rows`, to return the result quantised by it.
        backend: "triton", "cpp" or "reference". By default the tensor's device chooses.

    Returns:
        [..., intermediate_size] in the same dtype or, with `quantize`, its `QuantizedRows`.

    Example:
        >>> swiglu(torch.tensor([[0.0, 30.0, 5.0, 2.0]])).tolist()
        [[0.0, 60.0]]
    """
    # The reference stays plain PyTorch under a compiler, which can then fuse it.
    if backend == "reference" or not is_traced(gate_up):
        return _run(gate_up, quantize, backend)
    _check(gate_up, quantize)
    gated = from_tensors(torch.ops.lown.swiglu(gate_up.detach(), quantize, backend))
    return without_gradient("swiglu", gated, gate_up)


def _check(gate_up: Tensor, quantize: str | None) -> None:
    check_rows("gate_up", gate_up, ACTIVATIONS, 2 * MAX_WIDTH)
    if gate_up.shape[-1] % 2:
        raise ValueError(f"gate_up must have an even width, not {gate_up.shape[-1]}")
    if quantize is not None:
        check_recipe("quantize", quantize)


def _run(gate_up: Tensor, quantize: str | None, backend: str | None) -> Rows:
    _check(gate_up, quantize)
    if resolve_without_extension(backend, gate_up.device) == "triton" and gate_up.numel():
        return without_gradient("swiglu", triton_kernels().swiglu(gate_up, quantize), gate_up)
    gated = reference.swiglu(gate_up)
    return gated if quantize is None else quantize_rows(gated, quantize, backend)


def _registered(gate_up: Tensor, quantize: str | None, backend: str | None) -> list[Tensor]:
    return [output.contiguous() for output in as_tensors(_run(gate_up, quantize, backend))]


def _fake(gate_up: Tensor, quantize: str | None, backend: str | None) -> list[Tensor]:
    return as_tensors(empty_result(gate_up, gate_up.shape[-1] // 2, quantize))


library.define("swiglu(Tensor gate_up, str? quantize, str? backend) -> Tensor[]")
library.impl("swiglu", refusing_gradient("swiglu", _registered), "CompositeExplicitAutograd")
torch.library.register_fake("lown::swiglu", _fake, lib=library)
