"""Any ordinary image as upright, opaque, 8-bit RGB."""

import os
import reprlib
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps

from lown.paths import existing_file

MAX_PIXELS = 2**28  # 268 million: above a 200-megapixel photograph
ImageSource = str | os.PathLike | Image.Image | np.ndarray | torch.Tensor
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
# Pillow decodes an opened file at first use, and threads that share the image would share the file.
_lazy_decoding = threading.Lock()


def check_size(name: object, width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise ValueError(
            f"{name}: {width}x{height} is not between 1 and {MAX_PIXELS:,} pixels; resize it"
        )


def image_size(source: ImageSource) -> tuple[int, int]:
    """The upright (width, height), from the header where that is enough."""
    with _opened(source) as image:
        if image.format == "TIFF" or _has_late_exif(image):
            return ImageOps.exif_transpose(image).size  # Pillow learns these only as it decodes
        # The base method, since PNG's own decodes the pixels.
        sideways = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if sideways else image.size


def read_image(source: ImageSource) -> Image.Image:
    with _opened(source) as image:
        return _as_rgb(ImageOps.exif_transpose(image))


def copy_image(source: ImageSource) -> Image.Image:
    """An upright copy of an image in memory, which no later change to the original reaches."""
    with _opened(source) as image, _lazy_decoding:
        try:
            image.load()
        except (AssertionError, AttributeError) as error:  # Pillow's ways of missing its file
            raise ValueError(
                "it was closed before its pixels were read: pass its path, or call load() inside "
                "its `with` block"
            ) from error
        return ImageOps.exif_transpose(image)


@contextmanager
def _opened(source: ImageSource) -> Iterator[Image.Image]:
    """Open without decoding; whatever then goes wrong names the file."""
    path = existing_file(source) if isinstance(source, (str, os.PathLike)) else None
    name = path or getattr(source, "filename", None) or "the image"
    image = None
    try:
        image = _open_file(path) if path else _from_memory(source)
        check_size("its size", *image.size)
        yield image
    except Image.DecompressionBombError as error:
        raise ValueError(
            f"{name}: {error} Resize it, or raise PIL.Image.MAX_IMAGE_PIXELS"
        ) from error
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error
    except (OSError, SyntaxError, EOFError, struct.error, TypeError, IndexError) as error:
        raise OSError(
            f"{name}: cannot be read as an image; it may be cut or damaged ({error})"
        ) from error
    finally:
        if path and image:
            image.close()


def _open_file(path: Path) -> Image.Image:
    Image.init()
    try:
        # Opening EPS would run Ghostscript on the file.
        return Image.open(path, formats=[name for name in Image.ID if name != "EPS"])
    except Image.UnidentifiedImageError:
        with path.open("rb") as file:
            if file.read(12)[8:] not in _HEIF_BRANDS:
                raise ValueError(
                    "not an image, or one in a format that Pillow cannot read"
                ) from None
    try:
        import pillow_heif
    except ImportError:
        raise ValueError("reading HEIC needs a plugin: pip install pillow-heif") from None
    pillow_heif.register_heif_opener()
    return Image.open(path)


def _has_late_exif(image: Image.Image) -> bool:
    """Whether a PNG file stores its EXIF, or text that may hold it, after its pixels."""
    if image.format != "PNG" or getattr(image, "fp", None) is None:
        return False
    file, offset, past_pixels = image.fp, 8, False  # type: ignore[attr-defined]
    while True:
        file.seek(offset)
        length, kind = struct.unpack(">I4s", file.read(8).ljust(8, b"\0"))
        if kind in (b"IEND", b"\0\0\0\0"):
            return False
        if past_pixels and kind in (b"eXIf", b"iTXt", b"zTXt", b"tEXt"):
            return True
        past_pixels |= kind == b"IDAT"
        offset += length + 12


def _from_memory(source: Any) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, torch.Tensor):
        if source.is_meta or source.layout != torch.strided or source.is_nested:
            raise ValueError(
                "a tensor must be dense and hold its pixels, which a meta one does not"
            )
        source = (source.float() if source.is_floating_point() else source).numpy(force=True)
    if not isinstance(source, np.ndarray):
        raise ValueError(f"expected a path, a PIL image or an array, not {reprlib.repr(source)}")
    pixels = source[..., None] if source.ndim == 2 else source
    if pixels.ndim == 3 and pixels.shape[2] not in (1, 3, 4) and pixels.shape[0] in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4):
        raise ValueError(
            f"an array must be [height, width] with 1, 3 or 4 channels, not {list(source.shape)}"
        )
    check_size("its size", pixels.shape[1], pixels.shape[0])
    return Image.fromarray(_eight_bit(pixels[..., 0] if pixels.shape[2] == 1 else pixels))


def _eight_bit(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind == "u" and pixels.itemsize == 2:
        return ((pixels.astype(np.uint32) + 128) // 257).astype(np.uint8)
    if pixels.dtype.kind in "fb" and pixels.min() >= 0 and pixels.max() <= 1:
        return np.rint(pixels * 255.0).astype(np.uint8)
    raise ValueError(
        f"pixels must be uint8, uint16 or floats from 0 to 1, not {pixels.dtype} from "
        f"{pixels.min()} to {pixels.max()}"
    )


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # Pillow's own conversion would clip these at 255
        pixels = np.asarray(image)
        if image.mode == "I" and pixels.min() >= 0 and pixels.max() < 2**16:
            pixels = pixels.astype(np.uint16)  # how Pillow holds some 16-bit formats
        grey = _eight_bit(pixels)
        if "transparency" in image.info:
            grey[pixels == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
