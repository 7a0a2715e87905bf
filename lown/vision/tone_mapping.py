"""High dynamic range video as standard range, by the definitions of ITU-R BT.2100.

PyAV's wheels lack the zscale filter that FFmpeg's tonemap needs. The mapping in its scaler needs
FFmpeg 8, takes seconds to set up, and shows white as grey.
"""

import functools

import numpy as np

# FFmpeg's numbers for the transfer functions, and for the primaries of standard range.
PQ, HLG = 16, 18
_BT709 = 1
_WHITE_NITS = 203  # a sheet of paper, by BT.2408. Only highlights are brighter
_HLG_PEAK_NITS = 1000
_HLG_SYSTEM_GAMMA = 1.2
_DISPLAY_GAMMA = 2.4
_KNEE = 0.5  # light up to this share of white is kept, and the rest is compressed
_BAND_ROWS = 64
_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


def tone_map(signal: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Return uint16 RGB [height, width, 3] in PQ or HLG as 8-bit BT.709."""
    mapped = np.empty(signal.shape, np.uint8)
    for top in range(0, len(signal), _BAND_ROWS):  # a whole frame in floats would be large
        rows = slice(top, top + _BAND_ROWS)
        light = _nits(signal[rows], transfer) / _WHITE_NITS
        if primaries != _BT709:
            light = np.maximum(light @ _BT2020_TO_BT709.T, 0)
        mapped[rows] = np.rint(255 * _compress_highlights(light) ** (1 / _DISPLAY_GAMMA))
    return mapped


def _nits(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Return the light that a display gives for a signal."""
    if transfer == PQ:
        return _pq_nits()[signal]
    scene = _hlg_scene_light()[signal]
    luminance = (scene @ _BT2020_LUMINANCE)[..., None]
    return _HLG_PEAK_NITS * luminance ** (_HLG_SYSTEM_GAMMA - 1) * scene


def _compress_highlights(light: np.ndarray) -> np.ndarray:
    """Return light below 1, by Reinhard's curve above the knee. One gain a pixel keeps its hue."""
    red, green, blue = np.moveaxis(light, -1, 0)
    brightest = np.maximum(np.maximum(red, green), np.maximum(blue, _KNEE))
    excess = (brightest - _KNEE) / (1 - _KNEE)
    compressed = _KNEE + (1 - _KNEE) * excess / (1 + excess)
    return light * (compressed / brightest)[..., None]


@functools.cache
def _pq_nits() -> np.ndarray:
    """Return PQ's EOTF at every 16-bit value."""
    m1, m2, c1, c2, c3 = 0.1593017578125, 78.84375, 0.8359375, 18.8515625, 18.6875
    root = np.linspace(0, 1, 2**16) ** (1 / m2)
    return (10_000 * (np.maximum(root - c1, 0) / (c2 - c3 * root)) ** (1 / m1)).astype(np.float32)


@functools.cache
def _hlg_scene_light() -> np.ndarray:
    """Return HLG's inverse OETF at every 16-bit value."""
    a, b, c = 0.17883277, 0.28466892, 0.55991073
    signal = np.linspace(0, 1, 2**16, dtype=np.float32)
    return np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - c) / a) + b) / 12)
