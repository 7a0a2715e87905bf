"""The definition of `add_rms_norm`."""

from torch import Tensor
from torch.nn.functional import rms_norm


def add_rms_norm(
    hidden: Tensor, update: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Add an update, if any, to the residual stream. Return it and its RMSNorm."""
    residual = hidden if update is None else hidden + update
    return residual, rms_norm(residual, weight.shape, weight, eps)
