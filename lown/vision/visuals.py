"""An image or a video at one placeholder: its size is known at once, its pixels are read later."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from PIL import Image

from lown.vision import video
from lown.vision.images import ImageSource, image_size, read_image
from lown.vision.sampling import MAX_FRAMES, FrameSampling, time_instruction
from lown.vision.tiling import Layout, Tiling


@dataclass(frozen=True)
class Visual:
    layout: Layout
    read_tiles: Callable[[], list[Image.Image]]
    time_text: str | None = None  # only a video file has times


def plan_image(source: ImageSource, mode: str, tiling: Tiling) -> Visual:
    size = image_size(source)

    def read_tiles() -> list[Image.Image]:
        image = read_image(source)
        if image.size != size:
            raise ValueError(f"{source}: the image changed size while its request waited")
        return tiling.padded_tiles(image) if mode == "pad" else tiling.anyres_tiles(image)

    return Visual(
        tiling.padded_layout() if mode == "pad" else tiling.anyres_layout(*size), read_tiles
    )


def plan_frames(frames: Sequence[ImageSource], tiling: Tiling) -> Visual:
    if not 1 <= len(frames) <= MAX_FRAMES:
        raise ValueError(f"video must have from 1 to {MAX_FRAMES} frames, not {len(frames)}")
    for frame in frames:
        image_size(frame)  # refuses a missing or oversized frame before any work
    return Visual(
        tiling.video_layout(len(frames)), lambda: [tiling.squash(read_image(f)) for f in frames]
    )


def plan_video(path: str | os.PathLike, sampling: FrameSampling, tiling: Tiling) -> Visual:
    clip = video.probe(path)
    indices, times = sampling.choose(clip.frames, clip.rate)
    text = time_instruction(clip.frames / clip.rate, times)
    return Visual(
        tiling.video_layout(len(indices)),
        lambda: video.read_frames(clip, indices, tiling.squash),
        text,
    )
