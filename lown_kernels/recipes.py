"""The two ways to quantise rows to 8 bits, and the tensors that they give."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# The rotation mixes this many adjacent columns.
GROUP_SIZE = 64
# A GPU holds a whole row in registers to round it. The matmul's int32 sums also stay exact.
MAX_WIDTH = 2**16


class QuantizedRows(NamedTuple):
    """Quantised rows. Each row stands for its values times its scale."""

    values: Tensor  # [..., padded width]
    scales: Tensor  # float32 [...]


@dataclass(frozen=True)
class Recipe:
    """How rows are rounded."""

    dtype: torch.dtype  # of the values
    largest: float  # a row's largest magnitude becomes this value
    rotates: bool

    def padded_width(self, width: int) -> int:
        """Return the width of the values, which for a rotation is a whole number of groups."""
        return width + -width % GROUP_SIZE if self.rotates else width

    def empty_rows(self, like: Tensor, width: int) -> QuantizedRows:
        """Return unwritten storage for rows of `width`, with the leading axes of `like`."""
        shape = like.shape[:-1]
        return QuantizedRows(
            like.new_empty((*shape, self.padded_width(width)), dtype=self.dtype),
            like.new_empty(shape, dtype=torch.float32),
        )


RECIPES = {
    "w8a8": Recipe(torch.int8, largest=127.0, rotates=True),
    "fp8": Recipe(torch.float8_e4m3fn, largest=448.0, rotates=False),
}
# What an op gives that may round its result.
Rows = Tensor | QuantizedRows


def empty_result(like: Tensor, width: int, quantize: str | None) -> Rows:
    """Return unwritten rows of `width`: by the named recipe, or else in the dtype of `like`."""
    if quantize is None:
        return like.new_empty((*like.shape[:-1], width))
    return RECIPES[quantize].empty_rows(like, width)
