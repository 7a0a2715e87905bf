import base64
import io
import os
import struct
import sys
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, PngImagePlugin

import lown
from lown.files.contents import media_digest
from lown.vision.images import image_size, read_image
from lown.vision.pages import Page
from support.documents import tiff
from support.helpers import scene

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
    [
        (2, "FLIP_LEFT_RIGHT"),
        (3, "ROTATE_180"),
        (4, "FLIP_TOP_BOTTOM"),
        (5, "TRANSPOSE"),
        (6, "ROTATE_90"),
        (7, "TRANSVERSE"),
        (8, "ROTATE_270"),
    ],
)
def test_exif_rotation(tmp_path, suffix, orientation, stored):
    exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[0x112] = orientation
    options = {"quality": 95} if suffix in ("jpg", "webp") else {}
    CLEAN.transpose(Image.Transpose[stored]).save(path, exif=exif, **options)
    check(path, CLEAN, 2 if options else 0)
    with Image.open(path) as opened:
        check(opened, CLEAN, 2 if options else 0)
    check(read_image(path), CLEAN, 2 if options else 0)  # it is not turned a second time


def jpeg_with_exif(path, *entries):
    """Stored on its side. Each entry is a tag, a type, a count and four bytes of value."""
    table = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + table + bytes(4)
    CLEAN.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=95)
    return path


@pytest.mark.parametrize(
    "mistyped",
    [(0x11A, 2, 3, b"72\0"), (0x131, 11, 1, b"\0\0\x80?"), (0x213, 2, 2, b"x\0")],
    ids=["resolution as text", "software as a float", "positioning as text"],
)
def test_a_mistyped_exif_tag_does_no_harm(tmp_path, mistyped):
    check(jpeg_with_exif(tmp_path / "a.jpg", (0x112, 3, 1, b"\6"), mistyped), CLEAN, 2)


def test_an_orientation_written_as_text(tmp_path):
    check(jpeg_with_exif(tmp_path / "a.jpg", (0x112, 2, 2, b"6\0")), CLEAN, 2)


@pytest.mark.parametrize("kind", ["profile", "text", "international text", "text after the pixels"])
@pytest.mark.filterwarnings("ignore:.*profile is damaged")
def test_a_png_with_very_large_metadata(tmp_path, kind):
    path, large, notes = tmp_path / "a.png", "x" * 1_500_000, PngImagePlugin.PngInfo()
    if kind == "text":
        notes.add_text("Comment", large, zip=True)
    if kind == "international text":
        notes.add_itxt("XML:com.adobe.xmp", large, "en", "note", zip=True)
    profile = os.urandom(1_500_000) if kind == "profile" else None
    CLEAN.save(path, icc_profile=profile, pnginfo=notes)
    if kind == "text after the pixels":
        content, late = path.read_bytes(), b"Comment\0\0" + zlib.compress(large.encode())
        path.write_bytes(content[:-12] + chunk(b"zTXt", late) + content[-12:])
    check(path, CLEAN)
    check(path.read_bytes(), CLEAN)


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


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# The same profile with its red and blue primaries exchanged.
SBGR = SRGB.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_a_colour_profile_is_applied(tmp_path, mode, suffix):
    path, stored = tmp_path / f"a.{suffix}", CLEAN.convert(mode)
    expected = Image.merge("RGB", stored.convert("RGB").split()[::-1])
    if mode == "RGBA":
        stored.paste((0, 0, 0, 0), (0, 0, 64, 96))
        expected.paste("white", (0, 0, 64, 96))
    stored.save(path, icc_profile=SBGR)
    check(path, expected, 0.5)
    check(read_image(path), expected, 0.5)  # it is not applied a second time
    with Image.open(path) as opened:
        digests = {media_digest(lown.Request("", [image])) for image in (opened, stored)}
    assert len(digests) == 1


def test_a_pages_profile_is_its_own():
    check(Page(tiff((CLEAN, {34675: SBGR}), CLEAN), 2), CLEAN)


@pytest.mark.filterwarnings("error")
def test_a_profile_that_says_nothing_changes_nothing(tmp_path):
    path = tmp_path / "a.png"
    for image, profile in ((CLEAN, SRGB), (GREY, SBGR)):
        image.save(path, icc_profile=profile)
        check(path, image)
    CLEAN.save(path, icc_profile=SBGR[:200])
    with pytest.warns(UserWarning, match="profile is damaged"):
        check(path, CLEAN)


@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_sixteen_bits_are_scaled(tmp_path, suffix):
    Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257).save(tmp_path / f"a.{suffix}")
    check(tmp_path / f"a.{suffix}", GREY)


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(np.int32, 1), (np.int32, 257), (np.float32, 1), (np.float32, 1 / 255), (np.float32, 257)],
)
@pytest.mark.filterwarnings("error")
def test_a_32_bit_tiff_is_scaled_by_what_it_holds(tmp_path, dtype, scale):
    Image.fromarray((np.asarray(GREY, float) * scale).astype(dtype)).save(tmp_path / "a.tiff")
    check(tmp_path / "a.tiff", GREY)


@pytest.mark.parametrize("odd_value", [1.5, -3, np.nan, 1e6])
def test_floats_with_no_clear_white_are_refused(odd_value):
    with pytest.raises(ValueError, match="does not tell what white is"):
        read_image(Image.fromarray(np.array([[0, 0.5, odd_value]], np.float32)))


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_sixteen_bits_where_white_is_zero(tmp_path, compression):
    path = tmp_path / "a.tiff"
    negative = 65535 - np.asarray(GREY).astype(np.uint16) * 257
    Image.fromarray(negative).save(path, compression=compression)
    black_is_zero, white_is_zero = (struct.pack("<HHIH", 262, 3, 1, value) for value in (1, 0))
    path.write_bytes(path.read_bytes().replace(black_is_zero, white_is_zero))
    check(path, GREY)


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
def test_fewer_bits_stored_in_sixteen(tmp_path, bits):
    pixels = np.rint(np.asarray(GREY) / 255 * (2**bits - 1)).astype(np.uint16)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    with pytest.warns(UserWarning, match=rf"a\.png: .* read as {bits} bits"):
        check(tmp_path / "a.png", GREY)


@pytest.mark.filterwarnings("error")
def test_a_dark_picture_widened_from_8_bits_stays_dark():
    dark = np.asarray(GREY) // 20
    check(dark.astype(np.uint16) * 257, Image.fromarray(dark))


def png_bytes():
    CLEAN.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    "held",
    [
        bytes,
        bytearray,
        memoryview,
        io.BytesIO,
        lambda content: {"bytes": content, "path": "only-a-label.png"},
        lambda content: "data:image/png;base64," + base64.b64encode(content).decode(),
        lambda content: "DATA:image/jpeg;base64," + base64.encodebytes(content).decode(),
        lambda content: "data:image/png," + "".join(f"%{byte:02x}" for byte in content),
    ],
)
def test_images_as_programs_hold_them(held):
    check(held(png_bytes()), CLEAN)


def test_an_open_file_is_read_whole_and_left_as_it_was(tmp_path):
    (tmp_path / "a.png").write_bytes(png_bytes())
    with (tmp_path / "a.png").open("rb") as file:
        file.seek(9)
        check(file, CLEAN)
        assert file.tell() == 9
    check({"bytes": None, "path": str(tmp_path / "a.png")}, CLEAN)
    with pytest.raises(ValueError, match="closed"):
        read_image(file)
    with (tmp_path / "a.png").open() as text, pytest.raises(ValueError, match='"rb"'):
        read_image(text)


def test_a_pipe_can_be_read_once():
    reading, writing = os.pipe()
    os.write(writing, png_bytes())
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        assert read_image(pipe).tobytes() == CLEAN.tobytes()
        with pytest.raises(ValueError, match="only once"):
            read_image(pipe)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "empty"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 5 5\n", "not an image"),
        (png_bytes()[:200], "cut or damaged"),
        ("data:image/png;base64," + "*" * 10**5, "not valid base64"),
        ("data:;base64," + base64.urlsafe_b64encode(png_bytes()).decode(), "not valid base64"),
        ({"bytes": "text"}, "an image in a dict"),
        ({"bytes": None, "path": None}, "an image in a dict"),
        (7, "expected a path, bytes"),
    ],
    ids=lambda value: "",
)
def test_bad_images_in_memory_get_a_short_error(source, message):
    with pytest.raises((ValueError, OSError), match=message) as caught:
        read_image(source)
    assert len(str(caught.value)) < 200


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
@pytest.mark.filterwarnings("ignore:an animation")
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
        (b"\xff\x0a" + bytes(20), "pip install pillow-jxl-plugin"),
        (
            b"\x89PNG\r\n\x1a\n"
            + chunk(b"IHDR", struct.pack(">IIBBBBB", 10**5, 10**5, 8, 2, 0, 0, 0))
            + chunk(b"IDAT", b"x"),
            "pixels",
        ),
    ],
    ids=["missing", "empty", "text", "eps", "heic", "jxl", "huge"],
)
@pytest.mark.parametrize("pillow_limit", [None, 10**8])
def test_bad_files_are_named(tmp_path, monkeypatch, content, message, pillow_limit):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setitem(sys.modules, "pillow_jxl", None)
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
