"""What the kernels' launchers share."""

import inspect
import subprocess
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lown_kernels.backends import BackendError


def jit(*specialise: str) -> Callable[[Callable], Any]:
    """`triton.jit`, with no new build when a size or stride becomes 1 or a multiple of 16."""

    def decorate(function: Callable) -> Any:
        parameters = inspect.signature(function).parameters.values()
        names = [p.name for p in parameters if p.annotation is not tl.constexpr]
        return triton.jit(do_not_specialize=[n for n in names if n not in specialise])(function)

    return decorate


def option_arguments(option: Tensor | float | None) -> tuple[Any, int | None]:
    """A per-row option as the two arguments that `read_option` takes."""
    return option, option.stride(0) if isinstance(option, Tensor) else None


@triton.jit
def read_option(option: tl.tensor, stride: tl.tensor, row: tl.tensor) -> tl.tensor:
    if stride is None:  # noqa: SIM108 (Triton drops the dead branch of a statement only)
        value = option
    else:
        value = tl.load(option + row * stride)
    return value


INTERPRETED = not isinstance(read_option, triton.JITFunction)


def launch(
    kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **kwargs: Any
) -> None:
    """Triton launches on the current device's current stream, so make that the tensors' own."""
    try:
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            if (
                not INTERPRETED
                and triton.runtime.driver.active.get_current_target().backend == "cuda"
            ):
                # Left to choose, ptxas sometimes spills to save a few registers. 16 warps fit this.
                kwargs["maxnreg"] = 128
            kernel[grid](*args, **kwargs)
    except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
        if isinstance(error, RuntimeError) and "compiler" not in str(error):
            raise
        raise BackendError(
            f"Triton could not build its launcher ({error}). It needs a C compiler and Python's "
            "headers (on Debian, gcc and python3-dev); or use the backend 'reference'"
        ) from error
