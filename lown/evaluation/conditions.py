"""What a measured time depends on besides the request, and the memory that a run has taken."""

import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from lown.engine.budget import Budget
from lown.model import Model

Conditions = Mapping[str, Any]


def timing_conditions(model: Model, budget: Budget) -> dict[str, Any]:
    """Return what decides an answer's time. It may change when a run resumes."""
    device = model.device
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "threads": torch.get_num_threads() if device.type == "cpu" else None,
        "backend": model.backend,
        "compile": model.parts.transformer.is_compiled,
        "cuda_graphs": model.graphs is not None,
        **asdict(budget),
    }


def differences(stored: Iterable[Conditions], now: Conditions) -> list[str]:
    """Return each difference once, as in "batch_size was 8, now 1"."""
    found = {
        f"{name} was {conditions.get(name, 'unknown')}, now {value}"
        for conditions in stored
        for name, value in now.items()
        if conditions.get(name) != value
    }
    return sorted(found)


def peak_memory_bytes(device: torch.device) -> int | None:
    """Return this process's peak memory, weights included: tensors on a GPU, or else RAM."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # On Linux, getrusage would also count the parent's peak from before this process began.
    status = Path("/proc/self/status")
    if status.exists() and (match := re.search(rb"VmHWM:\s*(\d+) kB", status.read_bytes())):
        return 1024 * int(match[1])
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
