"""Many small arrays, moved between host and device as one."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 16
_DTYPES = {
    np.dtype("int64"): torch.int64,
    np.dtype("float32"): torch.float32,
    np.dtype("bool"): torch.bool,
}


def upload(arrays: Mapping[str, np.ndarray], device: torch.device) -> dict[str, Tensor]:
    """One copy of 1-D and 2-D arrays, which does not wait for the device."""
    starts, size = [], 0
    for array in arrays.values():
        starts.append(size)
        size += -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
    host = np.empty(size, np.uint8)
    for start, array in zip(starts, arrays.values(), strict=True):
        np.ndarray(array.shape, array.dtype, host.data, start)[...] = array
    packed = torch.from_numpy(host).to(device, non_blocking=True)
    typed = {dtype: packed.view(torch_dtype) for dtype, torch_dtype in _DTYPES.items()}
    return {
        name: typed[array.dtype].as_strided(
            array.shape, (*array.shape[1:], 1), start // array.itemsize
        )
        for start, (name, array) in zip(starts, arrays.items(), strict=True)
    }


def download(tokens: Tensor, log_confidence: Tensor, unmask: Tensor) -> tuple[np.ndarray, ...]:
    """The iteration's one read of the device."""
    packed = torch.stack([tokens, log_confidence.view(torch.int32), unmask]).cpu().numpy()
    return packed[0], packed[1].astype(np.int32).view(np.float32), packed[2] != 0
