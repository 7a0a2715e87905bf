"""Which implementation runs each op of a layer. A Triton kernel must first match its reference."""

import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lown_kernels import attend
from lown_kernels.attention import MAX_HEAD_DIM
from lown_kernels.backends import triton_kernels
from lown_kernels.reference import layers as reference

KERNEL_NAMES = ("add_rms_norm", "rotate_and_store", "swiglu", "attend")
_TRIAL_ROWS = 5
_TRIAL_KEYS = 600  # enough for `attend` to split them


@dataclass(frozen=True)
class LayerKernels:
    """The defaults are plain PyTorch. With no `attend`, torch attends one span at a time."""

    add_rms_norm: Callable[..., tuple[Tensor, Tensor]] = reference.add_rms_norm
    rotate_and_store: Callable[..., tuple[Tensor, Tensor, Tensor]] = reference.rotate_and_store
    swiglu: Callable[[Tensor], Tensor] = reference.swiglu
    attend: Callable[..., Tensor] | None = None
    problems: Mapping[str, str] = field(default_factory=dict)  # why a Triton kernel is not used


REFERENCE_KERNELS = LayerKernels()


@dataclass(frozen=True)
class LayerSizes:
    """The sizes that the kernels are built for."""

    heads: int
    kv_heads: int
    head_dim: int
    ffn_width: int
    rotate_in_float32: bool = False


@functools.cache
def checked_kernels(
    backend: str, device: torch.device, dtype: torch.dtype, sizes: LayerSizes
) -> LayerKernels:
    """Try each Triton kernel on a small input. Cached, so a failure warns only once."""
    if backend != "triton":
        return LayerKernels(problems=dict.fromkeys(KERNEL_NAMES, f"the backend is {backend}"))
    kernels = triton_kernels()
    candidates: dict[str, tuple[Callable, Callable]] = {
        "add_rms_norm": (kernels.add_rms_norm, reference.add_rms_norm),
        "rotate_and_store": (kernels.rotate_and_store, reference.rotate_and_store),
        "swiglu": (kernels.swiglu, reference.swiglu),
        "attend": (kernels.launch_attention, functools.partial(attend, backend="reference")),
    }
    trials = _trial_arguments(sizes, dtype)
    passed, problems = {}, {}
    for name, (kernel, its_reference) in candidates.items():
        if name == "attend" and sizes.head_dim > MAX_HEAD_DIM:
            problems[name] = f"it takes heads up to {MAX_HEAD_DIM} wide"
        elif problem := _problem(kernel, its_reference, trials[name], device, dtype):
            problems[name] = problem
            warnings.warn(f"lown is running without its {name} kernel: {problem}", stacklevel=2)
        else:
            passed[name] = kernel
    return LayerKernels(**passed, problems=problems)


def _trial_arguments(sizes: LayerSizes, dtype: torch.dtype) -> dict[str, list[tuple]]:
    """For each kernel, arguments on the CPU that reach each of its builds."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(dtype)

    def indices(*values: int) -> Tensor:
        return torch.tensor(values, device="cpu")

    rows = _TRIAL_ROWS
    hidden, update = random(2, rows, sizes.heads * sizes.head_dim)
    weight = random(sizes.heads * sizes.head_dim)
    heads = random(rows, sizes.heads + 2 * sizes.kv_heads, sizes.head_dim)
    cos, sin = random(2, rows, sizes.head_dim // 2).clamp(-1, 1)
    rotary = torch.cat([cos, cos, -sin, sin], 1).view(rows, 2, 1, sizes.head_dim)
    if sizes.rotate_in_float32:
        rotary = rotary.float()
    arena = random(2, _TRIAL_KEYS, sizes.kv_heads, sizes.head_dim)
    queries = 3 * random(rows, sizes.heads, sizes.head_dim)  # so that few keys dominate
    offsets, starts = indices(0, 2, rows), indices(0, 3)
    return {
        "add_rms_norm": [(hidden, update, weight, 1e-5), (hidden, None, weight, 1e-5)],
        "rotate_and_store": [
            (heads, rotary, sizes.kv_heads, None, None),
            (heads, rotary, sizes.kv_heads, arena[:, :9].contiguous(), indices(7, 0, 3, 4, 8)),
        ],
        "swiglu": [(random(rows, 2 * sizes.ffn_width),)],
        "attend": [
            (queries, *arena, offsets, starts, indices(2, _TRIAL_KEYS - 3), rows),
            (queries, *arena[:, :9], offsets, starts, indices(2, 6), rows),
        ],
    }


def _problem(
    kernel: Callable,
    its_reference: Callable,
    trials: list[tuple],
    device: torch.device,
    dtype: torch.dtype,
) -> str | None:
    tolerance = max(8 * torch.finfo(dtype).eps, 1e-4)
    for arguments in trials:
        expected = _outputs(its_reference, arguments, torch.device("cpu"))
        try:
            actual = _outputs(kernel, arguments, device)
        except Exception as error:  # the compiler's and the driver's errors have no common base
            return f"it failed on {device} ({' '.join(str(error).split())[:300]})"
        for ours, theirs in zip(actual, expected, strict=True):
            if not torch.allclose(ours, theirs, rtol=tolerance, atol=tolerance):
                return f"it did not match its reference on {device}"
    return None


def _outputs(function: Callable, arguments: tuple, device: torch.device) -> list[Tensor]:
    """What the function returns, and then its arguments but the first, such as a cache."""
    copies: list[Any] = [a.to(device, copy=True) if isinstance(a, Tensor) else a for a in arguments]
    returned = function(*copies)
    tensors = [returned] if isinstance(returned, Tensor) else list(returned)
    tensors += [copy for copy in copies[1:] if isinstance(copy, Tensor)]
    return [tensor.cpu().float() for tensor in tensors]
