"""Animated pictures and many-page TIFFs as video. FFmpeg reads only one frame of some."""

import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from PIL import Image

from lown.vision.images import check_size, opened_image, upright_rgb
from lown.vision.pages import each_frame

# GIF, PNG, WebP, AVIF and TIFF.
_SIGNATURES = re.compile(rb"GIF8|\x89PNG|RIFF....WEBP|....ftypavi[fs]|II[*+]\0|MM\0[*+]", re.DOTALL)
# Players give the usual time to a frame that asks for less than the shortest.
_SHORTEST_MILLISECONDS = 11
_USUAL_MILLISECONDS = 100
_PAGE_MILLISECONDS = 1000  # a page has no time of its own


def is_animation(path: Path) -> bool:
    """Return whether the file has a picture's format that can hold several frames."""
    with path.open("rb") as file:
        return _SIGNATURES.match(file.read(12)) is not None


def frame_durations(path: Path) -> list[float]:
    """Return the number of seconds for which each frame is shown."""
    durations = []
    with opened_image(path) as (image, _):
        for frame in each_frame(image):
            check_size("its size", *frame.size)
            frame.load()  # some formats tell the duration only then
            milliseconds = frame.info.get("duration", _PAGE_MILLISECONDS)
            if milliseconds < _SHORTEST_MILLISECONDS:
                milliseconds = _USUAL_MILLISECONDS
            durations.append(milliseconds / 1000)
    return durations


def frames_at(path: Path, wanted: Collection[int]) -> Iterator[tuple[int, Image.Image]]:
    """Yield each wanted frame with its index, in ascending order, as upright RGB."""
    with opened_image(path) as (image, name):
        for index, frame in enumerate(itertools.islice(each_frame(image), max(wanted) + 1)):
            if index in wanted:
                yield index, upright_rgb(frame, name, stack=path)
