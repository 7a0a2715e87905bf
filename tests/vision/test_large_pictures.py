"""A large picture is worked on in bands, which must give the pixels of working on it whole."""

import io
import os
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, features

from lown.vision.images import read_image
from lown.vision.tiling import Tiling


def noise(rng, size, mode="RGB"):
    return Image.fromarray(rng.integers(256, size=(size[1], size[0], len(mode)), dtype=np.uint8))


@pytest.mark.parametrize("tile_size", [5, 64, 384])
def test_a_padded_tile_is_the_whole_squares(tile_size):
    rng = np.random.default_rng(tile_size)
    tiling = Tiling(tile_size, 1, (), None, False)
    sizes = [(1, 1), (1, 700), (700, 1), (tile_size, 3), *rng.integers(1, 900, (12, 2)).tolist()]
    for width, height in sizes:
        image = noise(rng, (width, height))
        side = max(width, height)
        square = Image.new("RGB", (side, side), (127, 127, 127))
        square.paste(image, ((side - width) // 2, (side - height) // 2))
        assert tiling.padded_tiles(image)[0].tobytes() == tiling.squash(square).tobytes()


def test_padding_makes_no_image_much_larger_than_the_picture(monkeypatch):
    picture = Image.new("RGB", (4000, 1000))
    sizes = []
    new = Image.new
    monkeypatch.setattr(
        Image, "new", lambda mode, size, *rest: sizes.append(size) or new(mode, size, *rest)
    )
    Tiling(64, 1, (), None, False).padded_tiles(picture)
    assert max(width * height for width, height in sizes) < 4000 * 1000


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "RGB"])
def test_transparency_is_laid_on_white_in_every_band(mode):
    image = noise(np.random.default_rng(0), (7, 600), "RGBA").convert(mode)
    colour_key = {"transparency": image.getpixel((3, 500))} if mode == "RGB" else {}
    file = io.BytesIO()
    image.save(file, "PNG", **colour_key)
    whole = Image.open(file).convert("RGBA")
    expected = Image.alpha_composite(Image.new("RGBA", whole.size, "white"), whole).convert("RGB")
    assert read_image(file.getvalue()).tobytes() == expected.tobytes()


def test_only_a_files_pixels_are_used_without_a_copy():
    original = Image.new("RGB", (2, 2), "red")
    read_image(original).paste("blue", (0, 0, 2, 2))
    assert original.getpixel((0, 0)) == (255, 0, 0)


def resident_bytes(field):
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux")
def test_a_turned_transparent_webp_takes_three_copies_of_its_pixels():
    side, exif, file = 4096, Image.Exif(), io.BytesIO()
    exif[0x112] = 6
    Image.new("RGBA", (side, side), 99).save(file, "WEBP", lossless=True, method=0, exif=exif)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_bytes("VmRSS")
    read_image(file)
    assert resident_bytes("VmHWM") - before < 3.3 * 4 * side**2


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
@pytest.mark.parametrize("kind", ["WEBP", "AVIF"])
def test_a_frame_taken_from_its_decoder_is_pillows_own(kind, mode):
    if kind.lower() not in features.get_supported():
        pytest.skip(f"this Pillow has no {kind}")
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x112] = 6
    noise(np.random.default_rng(0), (31, 18), mode).save(file, kind, exif=exif)
    image = read_image(file)
    assert image.size == (18, 31) and image.tobytes() == read_image(Image.open(file)).tobytes()
