"""Describes the card or processor, and the versions, that a figure belongs to."""

import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from lown_kernels import __version__, cpu_paths, default_backend


def describe_machine(device: torch.device) -> dict[str, Any]:
    """Return the device's name and what else decides its speed, with the libraries' versions."""
    machine: dict[str, Any]
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        machine = {
            "device": card.name,
            "capability": f"{card.major}.{card.minor}",
            "memory_bytes": card.total_memory,
            "cuda": torch.version.cuda,
        }
    else:
        machine = {"device": _processor(), "threads": torch.get_num_threads(), **cpu_paths()}
    machine["backend"] = default_backend(device)
    machine |= {"lown": __version__, "python": platform.python_version()}
    return machine | installed_versions("torch", "triton")


def installed_versions(*packages: str) -> dict[str, str]:
    """Return the version of each of these packages that is installed."""
    found = ((name, next(iter(metadata.distributions(name=name)), None)) for name in packages)
    return {name: distribution.version for name, distribution in found if distribution}


def _processor() -> str:
    # On Linux, `platform` gives only the architecture.
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else []
    return names[0] if names else platform.processor() or platform.machine()
