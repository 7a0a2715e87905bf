"""The C++ extension, or why it is missing."""

import importlib
import os
from pathlib import Path
from typing import Any

HOW_TO_BUILD = (
    "install a C++17 compiler (GCC or Clang) and Python's headers, then run "
    "`pip install --force-reinstall --no-deps --no-cache-dir .` in lown's clone"
)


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
