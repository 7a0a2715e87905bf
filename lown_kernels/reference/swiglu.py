"""The definition of `swiglu`."""

from torch import Tensor
from torch.nn.functional import silu


def swiglu(gate_up: Tensor) -> Tensor:
    """Return silu(gate) * up, for [..., 2 * intermediate_size] with the gate first."""
    gate, up = gate_up.chunk(2, -1)
    return silu(gate) * up
