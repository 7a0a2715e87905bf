"""Any ordinary image as upright, opaque, 8-bit RGB."""

import functools
import io
import itertools
import os
import reprlib
import struct
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from hashlib import sha256
from typing import IO, Any, TypeGuard

import numpy as np
import torch
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin

from lown.digests import file_digest
from lown.errors import OutOfMemoryError, is_out_of_memory, notify
from lown.paths import existing_file
from lown.vision import depth, pdf
from lown.vision.pages import TIFF_SIGNATURE, File, Page, each_frame, page_name, tiff_pages
from lown.vision.payloads import unwrap
from lown.vision.profiles import transform_to_srgb

MAX_PIXELS = 2**28  # 268 million: above a 200-megapixel photograph
# A string is a path or a data URI, and a mapping is an image cell of the `datasets` library.
ImageSource = (
    str
    | os.PathLike
    | bytes
    | bytearray
    | memoryview
    | IO[bytes]
    | Mapping[str, Any]
    | Image.Image
    | np.ndarray
    | torch.Tensor
    | Page
)
_UNNAMED = "the image"
_ANIMATED = ("AVIF", "GIF", "PNG", "WEBP")
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
_JPEG_XL_SIGNATURES = (b"\xff\x0a", b"\0\0\0\x0cJXL ")
_WHITE_IS_ZERO = 0  # a value of TIFF's PhotometricInterpretation
# What makes the pixels upright, by EXIF orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)
_BAND_ROWS = 256
_PNG_SIGNATURE_BYTES = 8
# Pillow decodes an opened file at first use, and threads that share the image would share the file.
_lazy_decoding = threading.Lock()
# Pillow refuses a PNG with over 1 MiB in one note or profile, and image editors write more.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 2**24)


def check_size(name: object, width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise ValueError(
            f"{name}: {width}x{height} is not between 1 and {MAX_PIXELS:,} pixels; resize it"
        )


def image_size(source: ImageSource) -> tuple[int, int]:
    """Return the upright (width, height), from the header where that is enough."""
    with opened_image(source) as (image, _):
        file = getattr(image, "fp", None)
        if image.format == "TIFF" or (image.format == "PNG" and file and _has_late_chunks(file)):
            image.load()  # Pillow learns their orientation only as it decodes
        return (image.height, image.width) if _orientation(image) in _SIDEWAYS else image.size


def _has_late_chunks(png: IO[bytes]) -> bool:
    """Return whether anything follows a PNG's pixels, as ImageMagick's EXIF does."""
    png.seek(_PNG_SIGNATURE_BYTES)
    try:
        return PngImagePlugin.ChunkStream(png).verify()[-1] != b"IDAT"
    except (OSError, SyntaxError):
        return True  # decoding tells whether the damage matters


def page_sizes(file: File, limit: int | None = None) -> list[tuple[int, int]]:
    """Return the upright sizes of the first `limit` pages, without decoding any.

    Only a PDF and a TIFF of several pages have pages. For any other file, the list is empty.
    """
    with _opened_file(file) as (stream, _):
        head = stream.read(len(pdf.SIGNATURE))
        if head == pdf.SIGNATURE:
            return pdf.page_sizes(stream, limit)
        if not TIFF_SIGNATURE.match(head):
            return []
        pages = tiff_pages(_open_with_pillow(stream))
        sizes = [_tiff_page_size(page) for page in itertools.islice(pages, limit)]
        return sizes if len(sizes) > 1 else []


def _tiff_page_size(image: Any) -> tuple[int, int]:
    # Whether `size` is already turned depends on Pillow's version, so the tags are asked.
    width, height = image.tag_v2[ExifTags.Base.ImageWidth], image.tag_v2[ExifTags.Base.ImageLength]
    return (height, width) if _orientation(image) in _SIDEWAYS else (width, height)


def read_image(source: ImageSource) -> Image.Image:
    """Return any ordinary image as upright, opaque, 8-bit RGB. A file of pages gives its first."""
    with opened_image(source) as (image, name):
        is_from_file = image is not source
        if is_from_file and image.format in _ANIMATED and getattr(image, "is_animated", False):
            notify("an animation is read as its first frame: for all of them, give it as video")
        if is_from_file and image.format in ("AVIF", "WEBP") and hasattr(image, "_decoder"):
            return upright_rgb(_first_frame(image), name)
        stack = source.file if isinstance(source, Page) else None
        return upright_rgb(image, name, may_reuse=is_from_file, stack=stack)


def _first_frame(image: Any) -> Image.Image:
    """Return the first frame of an opened WebP or AVIF, which cannot be used afterwards.

    Pillow's own `load` would hold four whole copies: two in the decoder, its output, and the image.
    """
    decoder = vars(image).pop("_decoder")
    pixels = decoder.get_next() if image.format == "WEBP" else decoder.get_frame(0)
    del decoder
    if pixels is None:
        raise EOFError("its first frame does not decode")
    layout = getattr(image, "rawmode", image.mode)
    frame = Image.frombuffer(image.mode, image.size, pixels[0], "raw", layout, 0, 1)
    frame.info = image.info
    return frame


def copy_image(source: ImageSource, use_profile: bool = True) -> Image.Image:
    """Return an upright copy of an image, which no later change to the original reaches."""
    with opened_image(source) as (image, name), _lazy_decoding:
        try:
            image.load()
        except (AssertionError, AttributeError) as error:  # Pillow's ways of missing its file
            raise ValueError(
                "it was closed before its pixels were read: pass its path, or call load() inside "
                "its `with` block"
            ) from error
        return upright_rgb(image, name, use_profile=use_profile)


def bands(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """Yield an image as bands of rows, each with its top, so that no step needs a whole copy."""
    for top in range(0, image.height, _BAND_ROWS):
        yield top, image.crop((0, top, image.width, min(top + _BAND_ROWS, image.height)))


def upright_rgb(
    image: Image.Image,
    name: object,
    may_reuse: bool = False,
    use_profile: bool = True,
    stack: File | None = None,
) -> Image.Image:
    """Return the current frame of an opened image, as a viewer shows it.

    It is a copy, unless `may_reuse` says that nothing else uses the image's pixels. If it is
    a frame of the file `stack`, deep pixels get the scale that suits all of that file's frames.
    """
    image.load()
    turn = _TURNS.get(_orientation(image))
    if image.mode[0] in "IF":
        image = _as_grey(image, name, stack)
    transform = transform_to_srgb(image, name) if use_profile else None
    if transform or image.has_transparency_data:
        image = _opaque_srgb(image, transform)
    elif may_reuse and image.mode == "RGB":
        image = image._new(image.im)  # the same pixels, without the file or its EXIF
    else:
        image = image.convert("RGB")
    image.info = {}  # so that it is never turned a second time
    return image if turn is None else image.transpose(turn)


@contextmanager
def opened_image(source: ImageSource) -> Iterator[tuple[Image.Image, object]]:
    """Yield the undecoded image, and its name for messages. Any error in the block names it."""
    source = unwrap(source)
    if is_file(source) or isinstance(source, Page):
        with _opened_file(source) as (stream, name):
            image = _open_page(stream, source.number if isinstance(source, Page) else 1)
            check_size("its size", *image.size)
            yield image, name
        return
    name = getattr(source, "filename", None) or _UNNAMED
    with _naming_errors(name):
        image = _from_memory(source)
        check_size("its size", *image.size)
        yield image, name


def is_file(source: object) -> TypeGuard[File]:
    """Return whether an unwrapped image is a file's path or bytes, and not pixels or a page."""
    return isinstance(source, (str, os.PathLike, bytes))


@contextmanager
def _opened_file(source: File | Page) -> Iterator[tuple[IO[bytes], object]]:
    file = source.file if isinstance(source, Page) else source
    found = file if isinstance(file, bytes) else existing_file(file)
    name = _UNNAMED if isinstance(found, bytes) else found
    if isinstance(source, Page):
        name = page_name(name, source.number)
    with (
        _naming_errors(name),
        io.BytesIO(found) if isinstance(found, bytes) else found.open("rb") as stream,
    ):
        yield stream, name


@contextmanager
def _naming_errors(name: object) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise ValueError(
            f"{name}: {error} Resize it, or raise PIL.Image.MAX_IMAGE_PIXELS"
        ) from error
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error
    except PermissionError as error:
        raise PermissionError(f"{name}: cannot be read ({error.strerror})") from error
    except (
        OSError,
        SyntaxError,
        EOFError,
        struct.error,
        TypeError,
        LookupError,
        RuntimeError,  # from the AVIF decoder
    ) as error:
        if is_out_of_memory(error):  # a decoder's way of saying so
            raise OutOfMemoryError(f"{name}: out of memory while it was read") from error
        raise OSError(
            f"{name}: cannot be read as an image; it may be cut or damaged ({error})"
        ) from error


def _open_page(file: IO[bytes], number: int) -> Image.Image:
    if file.read(len(pdf.SIGNATURE)) == pdf.SIGNATURE:
        return pdf.draw_page(file, number)
    image = _open_with_pillow(file)
    pages = tiff_pages(image) if image.format == "TIFF" else [image]
    page = next(itertools.islice(pages, number - 1, None), None)
    if page is None:
        raise ValueError("the file has no such page")
    return page


def _open_with_pillow(file: IO[bytes]) -> Image.Image:
    file.seek(0)
    head = file.read(12)
    if not head:
        raise ValueError("it is empty; a stream that cannot seek can be read only once")
    Image.init()
    try:
        # Opening EPS would run Ghostscript on the file.
        return Image.open(file, formats=[name for name in Image.ID if name != "EPS"])
    except Image.UnidentifiedImageError:
        if head.startswith(_JPEG_XL_SIGNATURES):
            return _open_jpeg_xl(file)
        if head[8:] not in _HEIF_BRANDS:
            raise ValueError("not an image, or one in a format that lown cannot read") from None
    try:
        import pillow_heif
    except ImportError:
        raise ValueError("reading HEIC needs a plugin: pip install pillow-heif") from None
    pillow_heif.register_heif_opener()
    return Image.open(file, formats=["HEIF"])


def _open_jpeg_xl(file: IO[bytes]) -> Image.Image:
    try:
        import pillow_jxl  # noqa: F401 (importing it registers the format)
    except ImportError:
        raise ValueError("reading JPEG XL needs a plugin: pip install pillow-jxl-plugin") from None
    return Image.open(file, formats=["JXL"])


def _orientation(image: Image.Image) -> int:
    """Return EXIF's orientation, from 1 to 8. A fault in another tag does no harm."""
    try:
        # The base method, since PNG's own decodes the pixels.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError, struct.error):
        return 1  # viewers also show the pixels as they are stored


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
        raise ValueError(
            "expected a path, bytes, an open file, a data URI, a PIL image or an array, not "
            f"{reprlib.repr(source)}"
        )
    pixels = source[..., None] if source.ndim == 2 else source
    if pixels.ndim == 3 and pixels.shape[2] not in (1, 3, 4) and pixels.shape[0] in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4):
        raise ValueError(
            f"an array must be [height, width] with 1, 3 or 4 channels, not {list(source.shape)}"
        )
    check_size("its size", pixels.shape[1], pixels.shape[0])
    if pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    return Image.fromarray(depth.from_array(pixels, _UNNAMED))


def _opaque_srgb(image: Image.Image, transform: ImageCms.ImageCmsTransform | None) -> Image.Image:
    """Return an image with its colours transformed, and laid on white."""
    opaque = Image.new("RGB", image.size)
    for top, band in bands(image):
        rgba = band.convert("RGBA")
        if transform:
            alpha = rgba.getchannel("A")
            stored = band if band.mode == "CMYK" else rgba.convert(transform.input_mode)
            rgba = transform.apply(stored)
            rgba.putalpha(alpha)
        white = Image.new("RGBA", band.size, "white")
        opaque.paste(Image.alpha_composite(white, rgba), (0, top))
    return opaque


def _as_grey(image: Image.Image, name: object, stack: File | None) -> Image.Image:
    """Return a 16-bit, 32-bit or float image as 8-bit grey."""
    levels = _levels([image]) if stack is None else _levels_of_file(stack, image.mode)
    white = depth.white_level(levels, name)
    grey = Image.new("L", image.size)
    for top, band in bands(image):
        grey.paste(Image.fromarray(depth.to_eight_bits(np.asarray(band), white)), (0, top))
    tiff_tags = getattr(image, "tag_v2", {})
    # Pillow inverts such a TIFF only up to 8 bits.
    if tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        grey = ImageOps.invert(grey)
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(np.asarray(image) != image.info["transparency"]))
    return grey


def _levels(frames: Iterable[Image.Image]) -> depth.Levels:
    return depth.measure(np.asarray(band) for frame in frames for _, band in bands(frame))


def _levels_of_file(file: File, mode: str) -> depth.Levels:
    """Return the levels of all a file's frames of one mode. They are decoded once for a file."""
    digest = sha256(file).digest() if isinstance(file, bytes) else file_digest(existing_file(file))
    known = _known_levels(digest)
    if mode not in known:
        with opened_image(file) as (image, _):
            known[mode] = _levels(frame for frame in each_frame(image) if frame.mode == mode)
    return known[mode]


@functools.lru_cache(maxsize=256)
def _known_levels(digest: bytes) -> dict[str, depth.Levels]:
    """Return the place for a file's levels, by mode. Unlike the file, its digest is small."""
    return {}
