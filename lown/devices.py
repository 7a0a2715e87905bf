"""Reading the `device` and `dtype` arguments, and asking a device for its free memory."""

import os
from pathlib import Path

import psutil
import torch

from lown.errors import check_choice

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
# Where a container finds its own memory limit, under version 2 and version 1 of Linux's cgroups.
_CONTAINER_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)


def choose_device(device: torch.device | str | None) -> torch.device:
    """Return the named device, or else a GPU if there is one: under torchrun, this process's."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
        if chosen.type == "cuda" and chosen.index is None and "LOCAL_RANK" in os.environ:
            # Some launchers show each process only its own GPU.
            index = 0 if torch.cuda.device_count() == 1 else int(os.environ["LOCAL_RANK"])
            chosen = torch.device("cuda", index)
        probe = torch.zeros(1, device=chosen)
        probe.cpu()
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"device {device!r} cannot be used ({cause}); try 'cpu'") from error
    return probe.device


def dtype_name(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")


def choose_dtype(
    dtype: torch.dtype | str | None, device: torch.device, on_gpu: torch.dtype
) -> torch.dtype:
    if dtype is not None:
        return DTYPES[check_choice("dtype", dtype_name(dtype), DTYPES)]
    if device.type == "cpu":
        return torch.float32
    # A card before sm_80 has neither tensor cores nor fused attention for bfloat16.
    is_old = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    return torch.float16 if is_old and on_gpu == torch.bfloat16 else on_gpu


def free_bytes(device: torch.device) -> int | None:
    """Return the memory that this process can still take, or `None` if the device cannot tell."""
    if device.type == "cpu":
        return _free_host_bytes()
    # A GPU that shares the host's memory counts the system's file cache as taken.
    if device.type != "cuda" or torch.cuda.get_device_properties(device).is_integrated:
        return None
    free_on_device, _ = torch.cuda.mem_get_info(device)
    free_in_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free_on_device + free_in_torch


def _free_host_bytes() -> int:
    """Return the least that any limit leaves. Swap does not count, since it is far too slow."""
    process = psutil.Process()
    used = process.memory_info()
    allowances = [psutil.virtual_memory().available]
    for path in _CONTAINER_LIMITS:
        if path.exists() and (limit := path.read_text().strip()).isdigit():
            allowances.append(int(limit) - used.rss)
    if psutil.LINUX:
        address_limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if address_limit != psutil.RLIM_INFINITY:
            allowances.append(address_limit - used.vms)
    return max(min(allowances), 0)
