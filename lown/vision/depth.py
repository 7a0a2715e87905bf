"""Pixels of any depth as 8 bits. Pillow's own conversion would clip them at 255."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from lown.errors import notify

# Cameras and scanners store these many bits in 16.
_SENSOR_BITS = (8, 10, 12, 14)
# Fractions that peak between 1 and this may be overbright on a scale to 1, or dark on one to 255.
_HIGHEST_UNCLEAR_PEAK = 16


@dataclass(frozen=True)
class Levels:
    """What the values of a picture, or of all frames of a file, tell about their scale."""

    kind: str  # NumPy's letter for their type
    lowest: float
    highest: float
    has_fractions: bool
    is_widened: bool  # all are multiples of 257, as 8 bits are in 16


def from_array(pixels: np.ndarray, name: object) -> np.ndarray:
    """Return an array's pixels in 8 bits. Its dtype says which value is white."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind == "u" and pixels.itemsize == 2:
        return to_eight_bits(pixels, white_level(measure([pixels]), name))
    if pixels.dtype.kind in "fb" and pixels.min() >= 0 and pixels.max() <= 1:
        return to_eight_bits(pixels, white=1)
    raise ValueError(
        f"pixels must be uint8, uint16 or floats from 0 to 1, not {pixels.dtype} from "
        f"{pixels.min()} to {pixels.max()}"
    )


def measure(pieces: Iterable[np.ndarray]) -> Levels:
    """Return the levels of some pixels, which come in pieces so that few are in memory at once."""
    extremes = []
    has_fractions, is_widened = False, True
    for pixels in pieces:
        kind = pixels.dtype.kind
        extremes += [pixels.min(), pixels.max()]
        whole = np.rint(pixels) if kind == "f" else pixels
        has_fractions = has_fractions or bool((whole != pixels).any())
        is_widened = is_widened and not (whole % 257).any()
    return Levels(kind, np.min(extremes), np.max(extremes), has_fractions, is_widened)


def white_level(levels: Levels, name: object) -> int:
    """Return the value that is white among 16-bit, 32-bit or float pixels."""
    lowest, highest = levels.lowest, levels.highest
    if levels.kind == "f" and lowest >= 0 and highest <= 1:
        return 1
    is_unclear = levels.has_fractions and highest < _HIGHEST_UNCLEAR_PEAK
    if is_unclear or not (lowest >= 0 and highest <= 65535):
        raise ValueError(
            f"its pixels run from {lowest} to {highest}, which does not tell what white is: scale "
            "them to 0 to 255"
        )
    peak = round(float(highest))
    if levels.kind != "u" and peak <= 255:
        return 255
    bits = next((bits for bits in _SENSOR_BITS if peak < 2**bits), 16)
    if bits == 16 or levels.is_widened:
        return 65535
    notify(
        f"{name}: no 16-bit value is above {peak}, so it is read as {bits} bits; if it is meant "
        "to be dark, convert it to 8 bits"
    )
    return 2**bits - 1


def to_eight_bits(pixels: np.ndarray, white: int) -> np.ndarray:
    if white == 1:
        return np.rint(pixels * 255.0).astype(np.uint8)
    whole = np.rint(pixels).astype(np.uint16) if pixels.dtype.kind == "f" else pixels
    # A table needs no wider copy of the picture.
    eight_bits = ((np.arange(white + 1) * 255 + white // 2) // white).astype(np.uint8)
    return eight_bits[whole]
