"""Pillow's bicubic resize on several cores, with the same pixels."""

import os
from concurrent.futures import ThreadPoolExecutor

from PIL import Image

_MAX_THREADS = 4
_MIN_PIXELS_TO_SHARE = 2**20  # a smaller picture takes about as long as starting the threads
_STRIP = 256  # the rows or columns that a thread takes at a time


def resize(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Return what `image.resize(size, BICUBIC)` does, for an RGB image.

    Pillow resizes each row, and then each column of the result, and it lets other threads run
    meanwhile. So threads can share out first the rows, and then the columns.
    """
    width, height = size
    is_small = image.width * image.height < _MIN_PIXELS_TO_SHARE
    # Newer versions of Pillow start with the columns in these two cases, which rounds otherwise.
    is_tall = image.height > 100 * image.width
    loses_mostly_rows = image.height - height > 2 * (image.width - width)
    if is_small or is_tall or loses_mostly_rows:
        return image.resize(size, Image.Resampling.BICUBIC)

    narrowed = Image.new("RGB", (width, image.height), None)
    resized = Image.new("RGB", size, None)

    def resize_rows(top: int) -> None:
        rows = image.crop((0, top, image.width, min(top + _STRIP, image.height)))
        narrowed.paste(rows.resize((width, rows.height), Image.Resampling.BICUBIC), (0, top))

    def resize_columns(left: int) -> None:
        columns = narrowed.crop((left, 0, min(left + _STRIP, width), image.height))
        resized.paste(columns.resize((columns.width, height), Image.Resampling.BICUBIC), (left, 0))

    image.load()  # two threads must not both start to decode it
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS), "lown-resizer") as threads:
        list(threads.map(resize_rows, range(0, image.height, _STRIP)))
        list(threads.map(resize_columns, range(0, width, _STRIP)))
    return resized
