"""What a page is, and which of a TIFF's images are pages."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from PIL import ExifTags, Image, ImageSequence

File = str | os.PathLike | bytes  # a file's path, or its content
TIFF_SIGNATURE = re.compile(rb"II[*+]\0|MM\0[*+]")
_MAX_TIFF_IMAGES = 2**16  # TIFF counts its pages in 16 bits
# NewSubfileType's flags for a smaller copy and for a mask, and the older tag's value for the first.
_REDUCED_OR_MASK = 0b101
_OLD_REDUCED = 2


@dataclass(frozen=True)
class Page:
    """One page of a PDF or a TIFF, which stands wherever an image may."""

    file: File
    number: int  # from 1


def page_name(file_name: object, number: int) -> str:
    return f"{file_name}#page={number}"


def each_frame(image: Image.Image) -> Iterator[Image.Image]:
    """Yield an opened file at each frame of its animation, or at each page if it is a TIFF."""
    return tiff_pages(image) if image.format == "TIFF" else ImageSequence.Iterator(image)


def tiff_pages(image: Any) -> Iterator[Image.Image]:
    """Yield an opened TIFF at each of its pages in turn. Nothing is decoded."""
    has_page = False
    for frame in range(_MAX_TIFF_IMAGES):
        try:
            image.seek(frame)
        except EOFError:
            break
        except SyntaxError:  # Pillow has read the tags, but has no mode for a mask's pixels
            if _is_page(image.tag_v2):
                raise
        if _is_page(image.tag_v2):
            has_page = True
            _forget_earlier_pages(image)
            yield image
    else:
        raise ValueError(f"a TIFF must hold fewer than {_MAX_TIFF_IMAGES:,} images")
    if not has_page:  # a thumbnail that was saved alone is the picture
        image.seek(0)
        yield image


def _forget_earlier_pages(image: Any) -> None:
    """Drop the colour profile and the palette that Pillow carries over from an earlier page."""
    image.info["icc_profile"] = image.tag_v2.get(ExifTags.Base.InterColorProfile)
    if image.mode not in ("P", "PA"):
        image.palette = None


def _is_page(tags: Any) -> bool:
    """Return false for a thumbnail, a level of a pyramid, or a mask."""
    if tags.get(ExifTags.Base.NewSubfileType, 0) & _REDUCED_OR_MASK:
        return False
    return tags.get(ExifTags.Base.SubfileType) != _OLD_REDUCED
