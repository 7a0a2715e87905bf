"""The C++ extension, where it was built, and how tensors are described to it."""

import importlib
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

HOW_TO_BUILD = (
    "install a C++17 compiler (GCC or Clang) and Python's headers, then reinstall lown with "
    "`pip install --force-reinstall --no-deps --no-cache-dir`"
)

# The order of csrc/strided.h's DType.
_DTYPES = (
    torch.bool,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
)
_DTYPE_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}


def _load() -> tuple[Any, str | None]:
    try:
        return importlib.import_module("lown_kernels._C"), None
    except ImportError as error:
        note = Path(__file__).with_name("build_failure.txt")
        cause = f"its build failed: {note.read_text()}" if note.exists() else error
        return None, f"the C++ extension is missing ({cause}); to build it, {HOW_TO_BUILD}"


native, problem = _load()
# The fastest that the processor has, unless the environment names another.
instruction_set: str = os.environ.get("LOWN_CPU_ISA") or (
    native.instruction_sets()[0] if native else ""
)


def describe(matrix: Tensor) -> tuple[int, int, tuple[int, ...]]:
    return matrix.data_ptr(), _DTYPE_CODES[matrix.dtype], matrix.stride()


def describe_option(option: Tensor | float | None) -> object:
    """A number as it is; a tensor with one value a row as a column."""
    if isinstance(option, Tensor):
        return option.data_ptr(), _DTYPE_CODES[option.dtype], (option.stride(0), 0)
    return option
