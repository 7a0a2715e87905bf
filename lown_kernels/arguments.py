"""Checks that the ops share, and the decision to go through torch's dispatcher.

A kernel reads memory, where a lazily negated view such as `z.conj().imag` holds the negatives of
its values. So each tensor passes through `resolve_neg` on its way to one.
"""

import numbers
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

INTEGERS = (torch.int64, torch.int32)
FLAGS = (torch.bool,)
FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
# The dtypes that a model runs in.
ACTIVATIONS = (torch.float32, torch.float16, torch.bfloat16)
library = torch.library.Library("lown", "FRAGMENT")


def is_traced(tensor: object) -> bool:
    """Return whether a compiler, a tracer or a tensor subclass must see the call as one op.

    Any other call skips torch's dispatcher, which halves the time of a small op.
    """
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()  # or a trace would hold only the empty outputs
        or is_in_torch_dispatch_mode()
        or (type(tensor) is not Tensor and isinstance(tensor, Tensor))
    )


def check_tensor(
    name: str, tensor: object, dtypes: Sequence[torch.dtype], device: torch.device | None = None
) -> None:
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise ValueError(f"{name} must be a dense tensor")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the first argument is on {device}")


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in ACTIVATIONS:
        raise ValueError(f"dtype must be {' or '.join(map(str, ACTIVATIONS))}, not {dtype!r}")


def check_shape(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if tensor.shape != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")


def check_rows(name: str, rows: Tensor, dtypes: Sequence[torch.dtype], widest: int) -> None:
    """Check a tensor of shape [..., width]."""
    check_tensor(name, rows, dtypes)
    if rows.dim() == 0 or not 1 <= rows.shape[-1] <= widest:
        raise ValueError(
            f"{name} must be [..., width] with width from 1 to {widest}, not {list(rows.shape)}"
        )


def per_row(
    name: str,
    tensor: Tensor,
    dtypes: Sequence[torch.dtype],
    shape: Sequence[int],
    device: torch.device,
) -> Tensor:
    """Check an option given as a tensor, and return it with one entry for each row."""
    check_tensor(name, tensor, dtypes, device)
    tensor = tensor.resolve_neg()
    rows = 1
    for size in shape:
        rows *= size
    if tensor.dim() == 0:
        return tensor.expand(rows)
    if tensor.shape == (rows,):
        return tensor
    # Only an axis of 1 is broadcast. A missing axis could mean either of two.
    if tensor.dim() != len(shape) or any(
        own not in (1, size) for own, size in zip(tensor.shape, shape, strict=True)
    ):
        check_shape(name, tensor, shape)
    return tensor.expand(*shape).reshape(rows)


def integer(name: str, value: object, lowest: int, highest: int = 2**63 - 1) -> int:
    """Return the value as an int, after checking its type and its range."""
    if type(value) is not int and not isinstance(value, torch.SymInt):
        if not isinstance(value, numbers.Integral):
            raise ValueError(f"{name} must be an integer, not {value!r}")
        value = int(value)
    if not lowest <= value <= highest:
        raise ValueError(f"{name} must be at least {lowest} and at most {highest}, not {value}")
    return value  # type: ignore[return-value]
