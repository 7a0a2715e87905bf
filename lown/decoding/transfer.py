"""Many small arrays, moved between host and device as one."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

Arrays = Mapping[str, np.ndarray]

_ALIGNMENT = 16
_DTYPES = {
    np.dtype("int64"): torch.int64,
    np.dtype("int16"): torch.int16,
    np.dtype("float32"): torch.float32,
    np.dtype("bool"): torch.bool,
}


class Packing:
    """Where 1-D and 2-D arrays of these shapes lie in one buffer of bytes."""

    def __init__(self, arrays: Arrays) -> None:
        self.size = 0
        self._places = {}
        for name, array in arrays.items():
            self._places[name] = (self.size, array.shape, array.dtype)
            self.size += array.nbytes + -array.nbytes % _ALIGNMENT

    def host_views(self, buffer: np.ndarray) -> dict[str, np.ndarray]:
        return {
            name: np.ndarray(shape, dtype, buffer.data, start)
            for name, (start, shape, dtype) in self._places.items()
        }

    def device_views(self, buffer: Tensor) -> dict[str, Tensor]:
        typed = {dtype: buffer.view(torch_dtype) for dtype, torch_dtype in _DTYPES.items()}
        views = {}
        for name, (start, shape, dtype) in self._places.items():
            strides = (*shape[1:], 1)
            views[name] = typed[dtype].as_strided(shape, strides, start // dtype.itemsize)
        return views


def flatten(batch: object, path: str = "") -> dict[str, np.ndarray]:
    """Return the arrays in a dataclass of arrays, of further such dataclasses, and of dicts."""
    if isinstance(batch, np.ndarray):
        return {path: batch}
    arrays: dict[str, np.ndarray] = {}
    for name, member in _members(batch).items():
        if member is not None and not isinstance(member, int):
            arrays |= flatten(member, f"{path}.{name}")
    return arrays


def rebuild(batch: Any, uploaded: Mapping[str, Tensor], path: str = "") -> Any:
    """Return the same batch, with the uploaded tensors in the places of its arrays."""
    if isinstance(batch, np.ndarray):
        return uploaded[path]
    if batch is None or isinstance(batch, int):
        return batch
    members = {
        name: rebuild(member, uploaded, f"{path}.{name}")
        for name, member in _members(batch).items()
    }
    return type(batch)(**members)


def _members(batch: object) -> dict[str, Any]:
    return batch if isinstance(batch, dict) else vars(batch)


def upload(batch: Any, device: torch.device) -> Any:
    """Return the batch with its arrays on the device, after one copy that does not wait for it."""
    if device.type == "cpu":  # with no bus to cross, packing would only cost time
        return _as_tensors(batch)
    arrays = flatten(batch)
    packing = Packing(arrays)
    host = np.empty(packing.size, np.uint8)
    for name, view in packing.host_views(host).items():
        view[...] = arrays[name]
    on_device = torch.from_numpy(host).to(device, non_blocking=True)
    return rebuild(batch, packing.device_views(on_device))


def _as_tensors(batch: Any) -> Any:
    if isinstance(batch, np.ndarray):
        return torch.from_numpy(batch.copy())
    if batch is None or isinstance(batch, int):
        return batch
    return type(batch)(**{name: _as_tensors(member) for name, member in _members(batch).items()})


def download(tensor: Tensor) -> np.ndarray:
    """Return the tensor on the host. This is the one time that an iteration waits."""
    return tensor.cpu().numpy()
