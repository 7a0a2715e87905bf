"""Reading the `device` and `dtype` arguments."""

import os

import torch

from lown.errors import check_choice

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def choose_device(device: torch.device | str | None) -> torch.device:
    """By default a GPU if there is one: under torchrun, this process's own."""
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
