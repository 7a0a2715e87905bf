"""Pixels of any depth as 8 bits. Pillow's own conversion would clip them at 255."""

import numpy as np

from lown.errors import notify

# Cameras and scanners store these many bits in 16.
_SENSOR_BITS = (8, 10, 12, 14)
# Fractions that peak between 1 and this may be overbright on a scale to 1, or dark on one to 255.
_HIGHEST_UNCLEAR_PEAK = 16


def from_array(pixels: np.ndarray, name: object) -> np.ndarray:
    """Return an array's pixels in 8 bits. Its dtype says which value is white."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind == "u" and pixels.itemsize == 2:
        return _from_sixteen_bits(pixels, name)
    if pixels.dtype.kind in "fb" and pixels.min() >= 0 and pixels.max() <= 1:
        return np.rint(pixels * 255.0).astype(np.uint8)
    raise ValueError(
        f"pixels must be uint8, uint16 or floats from 0 to 1, not {pixels.dtype} from "
        f"{pixels.min()} to {pixels.max()}"
    )


def from_deep_image(pixels: np.ndarray, name: object) -> np.ndarray:
    """Return a 16-bit, 32-bit or float image's pixels in 8 bits, guessing white from its values."""
    lowest, highest = pixels.min(), pixels.max()
    is_float = pixels.dtype.kind == "f"
    if pixels.dtype.kind == "u" or (is_float and lowest >= 0 and highest <= 1):
        return from_array(pixels, name)
    is_unclear = is_float and highest < _HIGHEST_UNCLEAR_PEAK and (pixels % 1).any()
    if is_unclear or not (lowest >= 0 and highest <= 65535):
        raise ValueError(
            f"its pixels run from {lowest} to {highest}, which does not tell what white is: scale "
            "them to 0 to 255"
        )
    whole = np.rint(pixels).astype(np.uint16)
    return whole.astype(np.uint8) if whole.max() <= 255 else _from_sixteen_bits(whole, name)


def _from_sixteen_bits(pixels: np.ndarray, name: object) -> np.ndarray:
    highest = int(pixels.max())
    bits = next((bits for bits in _SENSOR_BITS if highest < 2**bits), 16)
    if bits < 16 and not (pixels % 257).any():  # a dark picture, widened from 8 bits
        bits = 16
    if bits < 16:
        notify(
            f"{name}: no 16-bit value is above {highest}, so it is read as {bits} bits; if it is "
            "meant to be dark, convert it to 8 bits"
        )
    white = 2**bits - 1
    # A table needs no wider copy of the picture.
    eight_bits = ((np.arange(white + 1) * 255 + white // 2) // white).astype(np.uint8)
    return eight_bits[pixels]
