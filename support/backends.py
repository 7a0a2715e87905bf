"""The backends under test, and the device whose tensors each takes."""

import importlib.util

import pytest
import torch

TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
TRITON = pytest.param(
    "triton", marks=[needs_triton, *([pytest.mark.gpu] if TRITON_DEVICE == "cuda" else [])]
)
BACKENDS = ["reference", "cpp", TRITON]


def device_of(backend):
    return TRITON_DEVICE if backend == "triton" else "cpu"


def on(backend, value):
    """Move a tensor to the backend's device, keeping its strides."""
    if not isinstance(value, torch.Tensor) or device_of(backend) == "cpu":
        return value
    whole = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage())
    return whole.to(device_of(backend)).as_strided(
        value.shape, value.stride(), value.storage_offset()
    )
