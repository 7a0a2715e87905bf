"""Drawing a picture in the terminal, two pixels to a character."""

import numpy as np
from PIL import Image

UPPER_HALF = "\u2580"
# The 256-colour palette, which more terminals have than true colour. Its first 16 entries follow
# the user's theme, so only the colour cube and the greys after them are used.
_FIRST_FIXED_COLOUR = 16
_LEVELS = (0, 95, 135, 175, 215, 255)
_PALETTE = np.array(
    [(red, green, blue) for red in _LEVELS for green in _LEVELS for blue in _LEVELS]
    + [(grey, grey, grey) for grey in range(8, 248, 10)]
)
# A pixel this far from the background, summed over its channels, is part of a shape.
_LEAST_CONTRAST = 100


def in_colour(picture: Image.Image, columns: int) -> list[str]:
    """Return the picture as rows of half blocks. Each shows one pixel, on the pixel below it."""
    pixels = _shrunk(picture, columns, pixels_per_row=2)
    distances = ((pixels[:, :, None] - _PALETTE) ** 2).sum(-1)
    colours = distances.argmin(-1) + _FIRST_FIXED_COLOUR
    rows = []
    for upper, lower in zip(colours[::2], colours[1::2], strict=True):
        cells = (
            f"\x1b[38;5;{ink};48;5;{paper}m{UPPER_HALF}"
            for ink, paper in zip(upper, lower, strict=True)
        )
        rows.append("".join(cells) + "\x1b[0m")
    return rows


def in_outline(picture: Image.Image, columns: int) -> list[str]:
    """Return rows that mark what stands out from the background, for output with no colour."""
    pixels = _shrunk(picture, columns - 2, pixels_per_row=1)
    background = np.median(pixels, axis=(0, 1))
    stands_out = np.abs(pixels - background).sum(-1) > _LEAST_CONTRAST
    edge = "+" + "-" * (columns - 2) + "+"
    rows = ["|" + "".join(np.where(row, "#", " ")) + "|" for row in stands_out]
    return [edge, *rows, edge]


def _shrunk(picture: Image.Image, columns: int, pixels_per_row: int) -> np.ndarray:
    """Return the pixels to draw. A character is about twice as high as it is wide."""
    rows = max(round(columns * picture.height / picture.width / 2), 1)
    size = (columns, rows * pixels_per_row)
    return np.asarray(picture.convert("RGB").resize(size, Image.Resampling.NEAREST), np.int64)
