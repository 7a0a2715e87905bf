"""Reading video files with PyAV, holding only the frames that are sampled."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from lown.paths import existing_file
from lown.vision.images import check_size

# Streams may end this much before the duration in the header without the file being cut.
_SLACK_SECONDS = 0.25


@dataclass(frozen=True)
class Clip:
    path: Path
    frames: int
    rate: float  # the average, in frames a second


def probe(name: str | os.PathLike) -> Clip:
    """Count the frames from the packets, undecoded: a header may lack the count, or be wrong."""
    path = existing_file(name)
    with _opened(path) as (container, stream):
        stored = shown = 0
        first, last, end = float("inf"), float("-inf"), 0.0
        for packet in container.demux():
            if packet.size == 0:
                continue
            time = None if packet.pts is None else float(packet.pts * packet.time_base)
            if time is not None:
                end = max(end, time + float((packet.duration or 0) * packet.time_base))
            if packet.stream.index == stream.index:
                stored += not packet.is_corrupt
                if not packet.is_discard:
                    shown += 1
                    if time is not None:
                        first, last = min(first, time), max(last, time)
        # Where the rate varies, the header's is nominal or rough: the timestamps give the average.
        measured = (shown - 1) / (last - first) if last > first else None
        rate = float(stream.average_rate or measured or stream.guessed_rate or 1)
        if measured and abs(measured / rate - 1) > 0.02:
            rate = measured
        promised = (container.duration or 0) / 1e6
        ends_early = end > 0 and promised - end > max(_SLACK_SECONDS, 1.5 / rate)
        # An edit list or dropped frames also leave fewer packets than the header counts, but
        # then the index ends inside the file.
        if shown == 0 or ends_early or (stored < stream.frames and _index_overruns(stream, path)):
            raise ValueError(f"{path}: the video is cut: it ends after {shown} frames")
        one_frame_a_packet = (
            container.format.name.startswith(("mov", "matroska"))
            and stream.codec_context.name != "vp8"
        )
    return Clip(path, shown if one_frame_a_packet else _count_by_decoding(path), rate)


def _count_by_decoding(path: Path) -> int:
    """For VP8's hidden frames, and formats that split fields or start between key frames."""
    with _opened(path) as (container, stream):
        if frames := sum(1 for _ in container.decode(stream)):
            return frames
    raise ValueError(f"{path}: the video is cut or damaged: no frame decodes")


def _index_overruns(stream: Any, path: Path) -> bool:
    entries = getattr(stream, "index_entries", None)  # older PyAV has none
    if not entries:
        return True
    return entries[-1].pos + entries[-1].size > path.stat().st_size


def read_frames(
    clip: Clip, indices: Sequence[int], shrink: Callable[[Image.Image], Image.Image]
) -> list[Image.Image]:
    """The upright RGB frames at these ascending indices, each passed through `shrink` at once."""
    wanted, kept, decoded = set(indices), {}, 0
    with _opened(clip.path) as (container, stream):
        for decoded, frame in enumerate(container.decode(stream), 1):
            if decoded - 1 in wanted:
                kept[decoded - 1] = shrink(frame.to_image().rotate(frame.rotation, expand=True))
                if len(kept) == len(wanted):
                    return [kept[index] for index in indices]
    raise ValueError(
        f"{clip.path}: the video is cut or damaged: {decoded} of {clip.frames} frames decode"
    )


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    try:
        import av
    except ImportError:
        raise ValueError(
            f"{path}: reading video needs PyAV: install lown's `video` extra, or `pip install av`"
        ) from None
    # Before version 19, a title that is not UTF-8 would make the whole file unreadable.
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        # A playlist posing as a video must not make FFmpeg fetch anything.
        with av.open(
            f"file:{path}",
            container_options={"protocol_whitelist": "file"},
            **lenient,
        ) as container:
            cover = av.stream.Disposition.attached_pic
            streams = [s for s in container.streams.video if not s.disposition & cover]
            if not streams:
                raise ValueError(f"{path}: the file has no video stream")
            codec = streams[0].codec_context
            if codec is None:
                raise ValueError(f"{path}: PyAV has no decoder for this video's codec")
            check_size(path, max(codec.width, 1), max(codec.height, 1))
            yield container, streams[0]
    except av.FFmpegError as error:
        raise ValueError(
            f"{path}: not a video, or a cut or damaged one ({error.strerror})"
        ) from error
