"""Which implementation runs an op."""

import functools
import importlib
import warnings
from types import ModuleType

import torch

from lown_kernels import extension
from lown_kernels.errors import BackendError

BACKENDS = ("triton", "cpp", "reference")


@functools.cache
def _import_triton_kernels() -> tuple[ModuleType | None, str | None]:
    """Return the kernels, or else why they cannot be imported."""
    # This waits for first use: importing Triton is slow, and fixes whether it interprets.
    try:
        return importlib.import_module("lown_kernels.gpu"), None
    except ImportError as error:
        return None, f"Triton cannot be imported ({error}); it is published for Linux only"


def triton_kernels() -> ModuleType:
    kernels, problem = _import_triton_kernels()
    if kernels is None:
        raise BackendError(problem)
    return kernels


def backend_problem(backend: str, device: torch.device) -> str | None:
    """Return why `backend` cannot take tensors on `device`, or `None` if it can."""
    if backend == "cpp":
        return extension.problem if device.type == "cpu" else f"it takes CPU tensors, not {device}"
    if backend == "triton":
        kernels, problem = _import_triton_kernels()
        if kernels is None:
            return problem
        if device.type == "cuda":
            return kernels.build_problem(device) if torch.cuda.is_available() else None
        if device.type == "cpu" and kernels.INTERPRETED:
            return None
        return f"it takes GPU tensors, not {device} (or CPU tensors, under TRITON_INTERPRET=1)"
    return None


@functools.cache
def resolve_backend(backend: str | None, device: torch.device) -> str:
    """Return the named backend if it can run, or choose one. A fallback warns only once."""
    if backend is None:
        backend = {"cuda": "triton", "cpu": "cpp"}.get(device.type, "reference")
        if problem := backend_problem(backend, device):
            warnings.warn(f"lown is running its slower reference backend: {problem}", stacklevel=2)
            return "reference"
    elif backend not in BACKENDS:
        raise BackendError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
    elif problem := backend_problem(backend, device):
        raise BackendError(f"backend {backend!r} cannot run: {problem}")
    return backend


def resolve_without_extension(backend: str | None, device: torch.device) -> str:
    """Return the backend of an op whose "cpp" is torch's own CPU code, and needs no extension."""
    if backend == "reference":  # it runs anywhere, and a compiler cannot trace `resolve_backend`
        return backend
    return "cpp" if backend is None and device.type == "cpu" else resolve_backend(backend, device)


def gpu_to_tune(device: torch.device | str) -> torch.device | None:
    """Return the GPU with its index, or `None` for another device. Tuning needs Triton."""
    device = torch.empty(0, device=device).device
    if device.type != "cuda":
        return None
    resolve_backend("triton", device)
    return device


def default_backend(device: torch.device | str) -> str:
    """Return the backend that the ops use for tensors on `device` when none is named."""
    return resolve_backend(None, torch.device(device))
