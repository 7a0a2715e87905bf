"""Which implementation runs each op of a layer."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from lown_kernels.reference import layers as reference


@dataclass(frozen=True)
class LayerKernels:
    """The defaults are the references, in plain PyTorch."""

    add_rms_norm: Callable[..., tuple[Tensor, Tensor]] = reference.add_rms_norm
    rotate_and_store: Callable[..., tuple[Tensor, Tensor, Tensor]] = reference.rotate_and_store
    swiglu: Callable[[Tensor], Tensor] = reference.swiglu


REFERENCE_KERNELS = LayerKernels()
