"""From 8-bit images to the numbers that a tower takes."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

Tile = Image.Image | np.ndarray  # RGB, in 8 bits


def stack_tiles(tiles: Sequence[Tile] | np.ndarray) -> np.ndarray:
    """Return tiles of one size as uint8 [tiles, height, width, 3]. Such an array is not copied."""
    if isinstance(tiles, np.ndarray):
        return tiles
    return np.stack([np.asarray(tile) for tile in tiles])


def normalise(
    tiles: Sequence[Tile] | np.ndarray,
    device: torch.device,
    mean: Sequence[float] = (0.5, 0.5, 0.5),
    std: Sequence[float] = (0.5, 0.5, 0.5),
) -> Tensor:
    """Return RGB tiles as contiguous float32 [tiles, 3, height, width], by default from -1 to 1."""
    pixels = torch.from_numpy(stack_tiles(tiles))
    pixels = pixels.to(device, non_blocking=True).permute(0, 3, 1, 2).contiguous()
    statistics = torch.from_numpy(np.array([mean, std], np.float32)).view(2, 3, 1, 1)
    centre, scale = statistics.to(device, non_blocking=True)
    return (pixels.float() / 255 - centre) / scale
