import random

import pytest
from PIL import Image

from lown.vision import resizing


@pytest.mark.parametrize("seed", range(3))
def test_threads_give_pillows_own_pixels(seed, monkeypatch):
    monkeypatch.setattr(resizing, "_MIN_PIXELS_TO_SHARE", 0)
    monkeypatch.setattr(resizing, "_STRIP", 50)
    rng = random.Random(seed)
    for _ in range(100):
        width, height, *size = (round(2 ** rng.uniform(0, 8.5)) for _ in range(4))
        image = Image.frombytes("RGB", (width, height), rng.randbytes(3 * width * height))
        expected = image.resize(size, Image.Resampling.BICUBIC)
        assert resizing.resize(image, tuple(size)).tobytes() == expected.tobytes()
