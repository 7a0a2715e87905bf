"""The definition of `quantize_rows`.

Every backend makes the same float32 operations in the same order, and so gives the same bits.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from lown_kernels.recipes import GROUP_SIZE, RECIPES, QuantizedRows


def rotate_groups(rows: Tensor) -> Tensor:
    """Multiply each group of 64 columns by H = (H4 ⊗ H4 ⊗ H4) / 8, which is its own inverse."""
    groups = rows.unflatten(-1, (rows.shape[-1] // GROUP_SIZE, 4, 4, 4))
    for axis in (-1, -2, -3):
        a, b, c, d = groups.unbind(axis)
        rows_of_h4 = [(a + b) + (c - d), (a + b) - (c - d), (c + d) + (a - b), (c + d) - (a - b)]
        groups = torch.stack(rows_of_h4, axis)
    return groups.flatten(-4) / 8


def quantize_rows(rows: Tensor, recipe_name: str) -> QuantizedRows:
    """Return the rows, rotated if the recipe says so, quantised with a scale for each."""
    recipe = RECIPES[recipe_name]
    rows = rows.float()
    if recipe.rotates:
        width = rows.shape[-1]
        rows = rotate_groups(pad(rows, (0, recipe.padded_width(width) - width)))

    magnitudes = rows.abs().amax(-1, keepdim=True)
    is_finite = magnitudes.isfinite()
    # On a GPU, torch would turn a division by a plain number into a less exact multiplication.
    scales = magnitudes / torch.full_like(magnitudes, recipe.largest)
    factors = scales.clamp(min=torch.finfo(torch.float32).tiny).reciprocal()
    scaled = torch.where(is_finite, rows * factors, 0.0)
    if recipe.dtype == torch.int8:
        scaled = scaled.round()
    scales = torch.where(is_finite, scales, torch.nan)
    return QuantizedRows(scaled.to(recipe.dtype).contiguous(), scales.squeeze(-1).contiguous())
