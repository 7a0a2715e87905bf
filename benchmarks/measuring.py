"""Clocks and memory gauges."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch


def seconds(function: Callable[[], object]) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    started = time.perf_counter()
    function()
    wait()
    return time.perf_counter() - started


def interleaved(functions: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Median seconds after one warm-up. Taking turns spreads a machine's drift over all."""
    times = [[seconds(function) for function in functions.values()] for _ in range(rounds + 1)]
    return dict(zip(functions, map(statistics.median, zip(*times[1:], strict=True)), strict=True))


def resident_bytes(field: str) -> int:
    """From Linux: "VmRSS" is now, and "VmHWM" the peak."""
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def extra_peak_bytes(function: Callable[[], object], device: str = "cpu") -> int:
    """The most memory that `function` holds, over what was in use before it."""
    gc.collect()
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_bytes("VmRSS")
    function()
    return resident_bytes("VmHWM") - before
