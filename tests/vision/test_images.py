import struct
import sys
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from lown.vision.images import image_size, read_image
from tests.helpers import scene

CLEAN = scene(3).crop((0, 0, 128, 96))
GREY = CLEAN.convert("L")


def check(source, expected, tolerance=0):
    image = read_image(source)
    assert image.mode == "RGB" and image.size == image_size(source) == expected.size
    assert (
        np.abs(np.asarray(image).astype(int) - np.asarray(expected.convert("RGB"))).mean()
        <= tolerance
    )


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(3, "ROTATE_180"), (6, "ROTATE_90"), (8, "ROTATE_270"), (5, "TRANSPOSE")],
)
def test_exif_rotation(tmp_path, suffix, orientation, stored):
    exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[0x112] = orientation
    options = {"quality": 95} if suffix in ("jpg", "webp") else {}
    CLEAN.transpose(Image.Transpose[stored]).save(path, exif=exif, **options)
    check(path, CLEAN, 2 if options else 0)
    with Image.open(path) as opened:
        check(opened, CLEAN, 2 if options else 0)


def test_exif_after_a_pngs_pixels(tmp_path):
    exif, path = Image.Exif(), tmp_path / "a.png"
    exif[0x112] = 6
    CLEAN.transpose(Image.Transpose.ROTATE_90).save(path)
    content = path.read_bytes()
    path.write_bytes(content[:-12] + chunk(b"eXIf", exif.tobytes()[6:]) + content[-12:])
    check(path, CLEAN)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "RGB"])
def test_transparency_is_laid_on_white(tmp_path, mode):
    keyed = {"P": {"transparency": 0}, "RGB": {"transparency": (0, 0, 0)}}
    Image.new(mode, (3, 2)).save(tmp_path / "a.png", **keyed.get(mode, {}))
    check(tmp_path / "a.png", Image.new("RGB", (3, 2), "white"))


@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_sixteen_bits_are_scaled(tmp_path, suffix):
    Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257).save(tmp_path / f"a.{suffix}")
    check(tmp_path / f"a.{suffix}", GREY)


@pytest.mark.parametrize(
    ("name", "image", "options", "tolerance"),
    [
        ("grey.png", GREY, {}, 0),
        ("bits.png", CLEAN.convert("1"), {}, 0),
        ("palette.png", CLEAN.quantize(), {}, 0),
        ("cmyk.jpg", CLEAN.convert("CMYK"), {"quality": 95}, 2),
        ("a.webp", CLEAN, {"lossless": True}, 0),
        ("a.tif", CLEAN, {"compression": "tiff_lzw"}, 0),
        ("moving.gif", CLEAN.quantize(), {"save_all": True, "append_images": [GREY]}, 0),
        ("really-png.jpg", CLEAN, {"format": "PNG"}, 0),
        ("UPPER.PNG", CLEAN, {}, 0),
        ("моя 猫 picture.png", CLEAN, {}, 0),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ordinary_files(tmp_path, name, image, options, tolerance):
    image.save(tmp_path / name, **options)
    check(str(tmp_path / name), image, tolerance)


def test_arrays():
    pixels = np.array(CLEAN)
    for source in (
        pixels,
        pixels / 255,
        pixels.astype(np.uint16) * 257,
        torch.tensor(pixels).permute(2, 0, 1),
    ):
        check(source, CLEAN)
    check(np.array(GREY), GREY)
    for wrong in (pixels.astype(float), np.zeros((5, 5, 5)), np.zeros((0, 5, 3)), b"bytes"):
        with pytest.raises(ValueError, match="the image"):
            read_image(wrong)


@pytest.mark.parametrize("size", [(1, 1), (60000, 2), (2, 60000)])
@pytest.mark.parametrize("mode", ["pad", "anyres"])
def test_extreme_shapes(demo, size, mode):
    result = demo.generate(
        "What?", Image.new("RGB", size, "red"), image_mode=mode, gen_length=2, stop=[]
    )
    assert len(result.tokens) == 2 and result.cost.visual_tokens >= 256


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no such file"),
        (b"", "empty"),
        (b"hello", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 5 5\n", "not an image"),
        (b"\0\0\0\x18ftypheic" + bytes(20), "pip install pillow-heif"),
        (
            b"\x89PNG\r\n\x1a\n"
            + chunk(b"IHDR", struct.pack(">IIBBBBB", 10**5, 10**5, 8, 2, 0, 0, 0))
            + chunk(b"IDAT", b"x"),
            "pixels",
        ),
    ],
    ids=["missing", "empty", "text", "eps", "heic", "huge"],
)
@pytest.mark.parametrize("pillow_limit", [None, 10**8])
def test_bad_files_are_named(tmp_path, monkeypatch, content, message, pillow_limit):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillow_limit)
    if content is not None:
        (tmp_path / "bad.png").write_bytes(content)
    with pytest.raises((ValueError, OSError), match=rf"bad\.png: .*{message}"):
        image_size(tmp_path / "bad.png")


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "gif", "tiff", "bmp"])
@pytest.mark.parametrize("share", [0.02, 0.6])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_cut_files_are_named(tmp_path, suffix, share):
    path = tmp_path / f"cut.{suffix}"
    CLEAN.save(path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises((ValueError, OSError), match=f"cut.{suffix}"):
        read_image(path)
