"""Files of several pages, written by Pillow."""

import io

from PIL import TiffImagePlugin

THUMBNAIL = {254: 1}  # NewSubfileType: a reduced copy


def tiff(*pages):
    """Return a TIFF's bytes. Each page is an image, or an image and its tags."""
    file = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(file) as writer:
        for page in pages:
            image, tags = page if isinstance(page, tuple) else (page, {})
            image.save(writer, "TIFF", tiffinfo=tags)
            writer.newFrame()
    return file.getvalue()


def pdf(first, *rest, dpi=144):
    """Return a PDF's bytes. At 144 dpi, lown draws each page at its image's size."""
    file = io.BytesIO()
    first.save(file, "PDF", save_all=True, append_images=rest, resolution=dpi, quality=100)
    return file.getvalue()
