"""A request's images and video, held from when it is handed over until their pixels are read.

The caller may reuse a buffer or a path in the meantime. So an image in memory is copied at once,
and a file that has changed by the time it is read is an error.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from PIL import Image

from lown.digests import FileVersion
from lown.vision import video
from lown.vision.images import ImageSource, copy_image, image_size, read_image
from lown.vision.payloads import unwrap
from lown.vision.sampling import MAX_FRAMES, FrameSampling, time_instruction

Shrink = Callable[[Image.Image], Image.Image]


@dataclass(frozen=True)
class HeldImage:
    """An image whose upright size is known, and whose pixels may still be in a file."""

    size: tuple[int, int]  # (width, height)
    read: Callable[[], Image.Image]


@dataclass(frozen=True)
class HeldVideo:
    """The frames that a model will see. `read` shrinks each at once, so few are whole in memory."""

    frames: int
    read: Callable[[Shrink], list[Image.Image]]
    time_text: str | None = None  # only a video file has times


def hold_image(source: ImageSource) -> HeldImage:
    image = unwrap(source)
    if isinstance(image, bytes):
        return HeldImage(image_size(image), lambda: read_image(image))
    if not isinstance(image, (str, os.PathLike)):
        copy = copy_image(image)
        return HeldImage(copy.size, lambda: read_image(copy))
    version = FileVersion(image)

    def read() -> Image.Image:
        with version.unchanged() as path:
            return read_image(path)

    return HeldImage(image_size(image), read)


def hold_frames(sources: Sequence[ImageSource]) -> HeldVideo:
    if not 1 <= len(sources) <= MAX_FRAMES:
        raise ValueError(f"video must have from 1 to {MAX_FRAMES} frames, not {len(sources)}")
    frames = [hold_image(source) for source in sources]
    return HeldVideo(len(frames), lambda shrink: [shrink(frame.read()) for frame in frames])


def hold_video_file(name: str | os.PathLike, sampling: FrameSampling) -> HeldVideo:
    version = FileVersion(name)
    clip = video.probe(version.path)
    indices, times = clip.sample(sampling)

    def read(shrink: Shrink) -> list[Image.Image]:
        with version.unchanged():
            return video.read_frames(clip, indices, shrink)

    return HeldVideo(len(indices), read, time_instruction(clip.duration, times))
