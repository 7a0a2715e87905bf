"""A request's images and video, held from when it is handed over until their pixels are read.

The caller may reuse a buffer or a path in the meantime. So an image in memory is copied at once,
and a file that has changed by the time it is read is an error.
"""

import hashlib
import os
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image

from lown.digests import FileVersion, read_digest
from lown.vision import depth, video
from lown.vision.images import (
    ImageSource,
    bands,
    copy_image,
    image_size,
    is_file,
    page_sizes,
    read_image,
)
from lown.vision.pages import Page
from lown.vision.payloads import unwrap
from lown.vision.sampling import MAX_FRAMES, FrameSampling, time_instruction

Shrink = Callable[[Image.Image], Image.Image]
TOO_MANY_IMAGES = f"a request takes at most {MAX_FRAMES} images, and each page of a file is one"


@dataclass(frozen=True)
class HeldImage:
    """An image whose upright size is known, and whose pixels may still be in a file."""

    size: tuple[int, int]  # (width, height)
    read: Callable[[], Image.Image]
    # Hashes the source, with no decoding. Images with equal digests have equal pixels.
    digest: Callable[[], Hashable]


@dataclass(frozen=True)
class HeldPages:
    """What a request gives as one image. The model sees each page as an image of its own."""

    pages: list[HeldImage]


@dataclass(frozen=True)
class HeldVideo:
    """The frames that a model will see. `read` shrinks each at once, so few are whole in memory."""

    frames: int
    read: Callable[[Shrink], list[Image.Image]]
    time_text: str | None = None  # only a video file has times


def hold_pages(source: ImageSource) -> HeldPages:
    """Return all pages of a PDF or a TIFF. Any other image, and a `Page`, is one page."""
    image = unwrap(source)
    file = image.file if isinstance(image, Page) else image
    if not is_file(file):
        copy = copy_image(image)
        return HeldPages(
            [HeldImage(copy.size, lambda: read_image(copy), lambda: pixel_digest(copy))]
        )
    version = None if isinstance(file, bytes) else FileVersion(file)

    def read(number: int | None) -> Image.Image:
        with version.unchanged() if version else nullcontext(file) as unchanged:
            return read_image(Page(unchanged, number) if number else unchanged)

    @cache  # the pages share it
    def file_digest() -> bytes:
        with version.unchanged() if version else nullcontext(file) as unchanged:
            if isinstance(unchanged, bytes):
                return hashlib.sha256(unchanged).digest()
            return read_digest(Path(unchanged))

    def held(size: tuple[int, int], number: int | None) -> HeldImage:
        return HeldImage(size, partial(read, number), lambda: (file_digest(), number))

    if isinstance(image, Page):
        sizes = page_sizes(file, limit=image.number + 1)
        if len(sizes) < image.number:
            raise ValueError("the file no longer has this page")
        return HeldPages([held(sizes[image.number - 1], image.number)])
    sizes = page_sizes(file, limit=MAX_FRAMES + 1)
    if not sizes:
        return HeldPages([held(image_size(file), None)])
    if len(sizes) > MAX_FRAMES:
        raise ValueError(TOO_MANY_IMAGES)
    return HeldPages([held(size, number) for number, size in enumerate(sizes, 1)])


def pixel_digest(image: Image.Image) -> bytes:
    """Return the SHA-256 of an image in memory. Other threads run between its bands."""
    digest = hashlib.sha256(f"{image.mode}{image.size}".encode())
    for _, band in bands(image):
        digest.update(band.tobytes())
    return digest.digest()


def hold_image(source: ImageSource) -> HeldImage:
    """Return an image, or the first page of a file that has several."""
    return hold_pages(source).pages[0]


def hold_frames(sources: Sequence[ImageSource]) -> HeldVideo:
    _check_frame_count(len(sources))  # before any is opened
    if isinstance(sources, np.ndarray) and sources.dtype == np.uint16:
        sources = list(depth.from_array(sources, "the video"))  # one scale for all its frames
    frames = [page for source in sources for page in hold_pages(source).pages]
    _check_frame_count(len(frames))
    return HeldVideo(len(frames), lambda shrink: [shrink(frame.read()) for frame in frames])


def _check_frame_count(count: int) -> None:
    if not 1 <= count <= MAX_FRAMES:
        raise ValueError(f"video must have from 1 to {MAX_FRAMES} frames, not {count}")


def hold_video_file(name: str | os.PathLike, sampling: FrameSampling) -> HeldVideo:
    version = FileVersion(name)
    clip = video.probe(version.path)
    indices, times = clip.sample(sampling)

    def read(shrink: Shrink) -> list[Image.Image]:
        with version.unchanged():
            return video.read_frames(clip, indices, shrink)

    return HeldVideo(len(indices), read, time_instruction(clip.duration, times))
