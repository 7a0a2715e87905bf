"""What the kernels' launchers share."""

import functools
import inspect
import subprocess
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lown_kernels.errors import BackendError, one_line
from lown_kernels.plans import Launched

# Triton's own launch spends most of its time finding the build for the arguments, so the builds
# are kept here. That relies on how these versions specialise arguments and call a build.
_TRITON_VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])
_KEEPS_BUILDS = (3, 6) <= _TRITON_VERSION <= (3, 9) and torch.version.hip is None
# Earlier versions of Triton lack tensor descriptors, or have not been tried with ours.
HAS_DESCRIPTORS = _TRITON_VERSION >= (3, 6)
_builds: dict[tuple, Any] = {}
_INT32 = range(-(2**31), 2**31)


def jit(*specialise: str) -> Callable[[Callable], Any]:
    """Return a `triton.jit` that builds nothing new when a size becomes 1 or a multiple of 16.

    The arguments named in `specialise` do get such builds, which wide loads need.
    """

    def decorate(function: Callable) -> Any:
        parameters = inspect.signature(function).parameters.values()
        names = [p.name for p in parameters if p.annotation is not tl.constexpr]
        return triton.jit(do_not_specialize=[n for n in names if n not in specialise])(function)

    return decorate


def option_arguments(option: Tensor | float | None) -> tuple[Any, int | None]:
    """Return a per-row option as the two arguments that `read_option` takes."""
    return option, option.stride(0) if isinstance(option, Tensor) else None


@triton.jit
def read_option(option: tl.tensor, stride: tl.tensor, row: tl.tensor) -> tl.tensor:
    if stride is None:  # noqa: SIM108 (Triton drops the dead branch of a statement only)
        value = option
    else:
        value = tl.load(option + row * stride)
    return value


INTERPRETED = not isinstance(read_option, triton.JITFunction)
# Before Triton 3.8, the interpreter cannot run `range` to a bound that is known only at run time.
NEEDS_CONSTANT_BOUNDS = INTERPRETED and _TRITON_VERSION < (3, 8)


# Triton's own `cdiv` and `next_power_of_2` cost microseconds when called from Python.
def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def loop_bound(number: int) -> Any:
    """Return an argument that a kernel's `range` can run to."""
    return tl.constexpr(number) if NEEDS_CONSTANT_BOUNDS else number


def contiguous(tensor: Tensor) -> Tensor:
    """Return the tensor with its values in order in memory, even if it is a negated view."""
    return tensor.contiguous().resolve_neg()


def readable_rows(rows: Tensor) -> Tensor:
    """Return the rows with their values side by side, and with 32-bit offsets within a tile."""
    is_readable = rows.stride(-1) == 1 and rows.stride(0) < 2**23 and not rows.is_neg()
    return rows if is_readable else contiguous(rows)


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """Return the card's count. The interpreter gets an H100's, so that it takes a GPU's paths."""
    if device.type != "cuda":
        return 132
    return torch.cuda.get_device_properties(device).multi_processor_count


@functools.cache
def architecture(device: torch.device) -> int | str | None:
    """Return Triton's target: 90 for NVIDIA's sm_90, a name for AMD, `None` if it interprets."""
    if INTERPRETED:
        return None
    with torch.cuda.device(device if device.type == "cuda" else -1):
        return triton.runtime.driver.active.get_current_target().arch


def launch(
    kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any
) -> Launched | None:
    """Launch on the current stream of the tensors' own device.

    Return the launch, so that a plan can repeat it, or `None` if this Triton's builds are not kept.

    `args` are the kernel's run-time arguments. `options` are its compile-time ones, which follow
    them in its signature, and Triton's own.
    """
    if device.type == "cuda" and not INTERPRETED and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return launch(kernel, grid, device, *args, **options)
    if device.type != "cuda" or INTERPRETED or not _KEEPS_BUILDS:
        _build_and_launch(kernel, grid, args, options)
        return None

    key = (id(kernel), device.index, *options.items(), *map(_specialisation, args))
    is_new = key not in _builds
    if is_new:
        constants = [options[name] for name in kernel.arg_names[len(args) :]]
        _builds[key] = _build_and_launch(kernel, grid, args, options), constants
    build, constants = _builds[key]
    launched = Launched(build[(*grid, 1, 1)[:3]], (*args, *constants))
    if not is_new:
        launched.run(*launched.arguments)
    return launched


def stream_reader() -> Callable[[int], int]:
    """Return Triton's function from a device's index to its current stream."""
    return triton.runtime.driver.active.get_current_stream


def _specialisation(argument: Any) -> Any:
    """Return all that Triton may build into a kernel about this argument."""
    if type(argument) is int:
        return argument == 1, argument % 16 == 0, argument in _INT32
    if isinstance(argument, Tensor):
        return argument.dtype, argument.data_ptr() % 16 == 0
    return type(argument)


def _build_and_launch(kernel: Any, grid: tuple[int, ...], args: tuple, options: dict) -> Any:
    # Triton 3.9 warns that it will change this default.
    options = {"enable_fp_fusion": True, **options}
    # Left to choose, ptxas sometimes spills to save a few registers. 16 warps fit 128 each.
    registers = options.pop("maxnreg", 128)
    try:
        if not INTERPRETED and triton.runtime.driver.active.get_current_target().backend == "cuda":
            options["maxnreg"] = registers
        return kernel[grid](*args, **options)
    except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
        if isinstance(error, RuntimeError) and "compiler" not in str(error):
            raise
        raise BackendError(
            f"Triton could not build its launcher ({error}). It needs a C compiler and Python's "
            "headers (on Debian, gcc and python3-dev); or use the backend 'reference'"
        ) from error


@jit()
def _trial_kernel(output_ptr: tl.tensor) -> None:
    tl.store(output_ptr, 1)


@functools.cache
def build_problem(device: torch.device) -> str | None:
    """Return why Triton cannot build and launch a kernel on this GPU, or `None` if it can."""
    output = torch.empty(1, dtype=torch.int32, device=device)
    try:
        launch(_trial_kernel, (1,), output.device, output)
    except BackendError as error:
        return str(error)
    except Exception as error:  # the compiler's and the driver's errors have no common base
        return f"Triton cannot run on {device} ({one_line(error)})"
    return None
