"""Which implementation runs each op of a model. A Triton kernel must first match its reference."""

import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lown.layers.trials import (
    LayerSizes,
    Rows,
    trial_arguments,
    trial_problem,
    try_constrained,
    try_predict,
    try_selection,
)
from lown_kernels import (
    MAX_HEAD_DIM,
    QuantizedRows,
    add_rms_norm,
    attend,
    quantize_rows,
    rotate_and_store,
    swiglu,
    w8a8_matmul,
)

KERNEL_NAMES = ("add_rms_norm", "rotate_and_store", "swiglu", "attend")
# The further kernels that a model needs for each eight-bit recipe.
_EIGHT_BIT_KERNELS = {None: (), "fp8": ("quantize_rows",), "w8a8": ("quantize_rows", "w8a8_matmul")}
# The ops of a step, which the loop calls itself.
STEP_OPS: dict[str, Callable] = {
    "predict": try_predict,
    "predict_constrained": try_constrained,
    "certify_and_select": try_selection,
}


def _ops_on(backend: str) -> dict[str, Callable]:
    ops: list[Callable] = [add_rms_norm, rotate_and_store, swiglu, quantize_rows, w8a8_matmul]
    return {op.__name__: partial(op, backend=backend) for op in ops}


_REFERENCE = _ops_on("reference")


@dataclass(frozen=True)
class LayerKernels:
    """The function that runs each op of a layer.

    The defaults are plain PyTorch. With no `attend`, torch attends one span at a time.
    """

    add_rms_norm: Callable[..., tuple[Tensor, Any]] = _REFERENCE["add_rms_norm"]
    rotate_and_store: Callable[..., tuple[Tensor, Tensor, Tensor]] = _REFERENCE["rotate_and_store"]
    swiglu: Callable[..., Rows] = _REFERENCE["swiglu"]
    attend: Callable[..., Tensor] | None = None
    quantize_rows: Callable[..., QuantizedRows] = _REFERENCE["quantize_rows"]
    w8a8_matmul: Callable[..., Tensor] = _REFERENCE["w8a8_matmul"]
    # For each kernel that the model needs: why Triton's is not used, or `None` if it is.
    problems: Mapping[str, str | None] = field(default_factory=dict)

    def without(self, name: str, problem: str) -> "LayerKernels":
        """Return these kernels with the named one's reference in its place."""
        plain = {name: getattr(REFERENCE_KERNELS, name)}
        return replace(self, **plain, problems={**self.problems, name: problem})


REFERENCE_KERNELS = LayerKernels()


@functools.cache
def checked_kernels(
    backend: str, device: torch.device, dtype: torch.dtype, sizes: LayerSizes
) -> LayerKernels:
    """Return the backend's kernels, less any Triton kernel that fails a trial on small inputs.

    The result is cached, so a failure warns only once.
    """
    names = (*KERNEL_NAMES, *_EIGHT_BIT_KERNELS[sizes.recipe], *STEP_OPS)
    if backend != "triton":
        # The C++ backend differs from the reference only in its eight-bit rounding and matmul.
        ops = _ops_on(backend) if sizes.recipe else _REFERENCE
        return LayerKernels(**ops, problems=dict.fromkeys(names, f"the backend is {backend}"))
    ops = _ops_on(backend)
    ops["attend"] = partial(attend, backend=backend)
    references = vars(REFERENCE_KERNELS) | {"attend": partial(attend, backend="reference")}
    for name, op in STEP_OPS.items():
        ops[name] = partial(op, backend=backend)
        references[name] = partial(op, backend="reference")

    trials = trial_arguments(sizes, dtype)
    problems: dict[str, str | None] = {}
    for name in names:
        if name == "attend" and (problem := _attention_problem(device, dtype, sizes)):
            problems[name] = problem
            continue
        problems[name] = trial_problem(ops[name], references[name], trials[name], device, dtype)
        if problem := problems[name]:
            warn_of_kernel(name, problem)
    passed = {name: ops[name] for name in names if not problems[name] and name not in STEP_OPS}
    return LayerKernels(**passed, problems=problems)


def warn_of_kernel(name: str, problem: str) -> None:
    warnings.warn(f"lown is running without its {name} kernel: {problem}", stacklevel=3)


def _attention_problem(device: torch.device, dtype: torch.dtype, sizes: LayerSizes) -> str | None:
    """Return why `attend` is not even tried, or `None` if it is."""
    if sizes.head_dim > MAX_HEAD_DIM:
        return f"it takes heads up to {MAX_HEAD_DIM} wide"
    if device.type == "cuda" and dtype != torch.float32:
        major, minor = torch.cuda.get_device_capability(device)
        if major < 8:
            return (
                f"it needs the tensor cores of sm_80 or later, and this card is sm_{major}{minor}"
            )
    return None
