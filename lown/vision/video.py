"""Reading video files with PyAV, holding only the frames that are sampled."""

import functools
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lown.digests import file_digest
from lown.errors import install_advice
from lown.paths import existing_file
from lown.vision import animation
from lown.vision.images import check_size
from lown.vision.sampling import FrameSampling
from lown.vision.tone_mapping import HLG, PQ, tone_map

# Streams may end this much before the duration in the header without the file being cut.
_SLACK_SECONDS = 0.25
# A comparison sizes each of its samples several times over. A clip takes little memory.
_REMEMBERED_CLIPS = 2**16


@dataclass(frozen=True)
class Clip:
    """What is known of a video before its frames are read."""

    path: Path
    frames: int
    rate: float  # the average, in frames a second
    duration: float  # in seconds
    uneven_times: np.ndarray | None  # each frame's time from 0, or None if the rate is constant

    def sample(self, sampling: FrameSampling) -> tuple[list[int], list[float]]:
        """Return the indices of the frames that a model sees, and their times."""
        if self.uneven_times is None:
            return sampling.choose(self.frames, self.rate)
        return sampling.choose_by_time(self.uneven_times)


@dataclass(frozen=True)
class _Packets:
    """What a video's packets tell without being decoded."""

    times: list[float | None]  # when each shown packet of the video starts, in the file's order
    stored: int  # how many of its packets are whole, shown or not
    video_end: float
    end: float  # when the last of all streams ends


def probe(name: str | os.PathLike) -> Clip:
    """Return a video's `Clip`. Its packets are counted, since a header's count may be wrong."""
    path = existing_file(name)
    if not animation.is_animation(path):
        with _opened(path) as (container, stream):
            if _has_one_frame_per_packet(container, stream):
                packets, rate = _scan(path, container, stream)
                return _clip(path, packets.times, rate, packets.video_end)
    return _probe_by_decoding(path, file_digest(path))


@functools.lru_cache(maxsize=_REMEMBERED_CLIPS)
def _probe_by_decoding(path: Path, digest: bytes) -> Clip:
    """Return the `Clip` by decoding every frame. That is slow, so it is cached by `digest`."""
    if animation.is_animation(path):
        durations = animation.frame_durations(path)
        *starts, end = np.cumsum([0, *durations]).tolist()
        rate = (len(starts) - 1) / starts[-1] if len(starts) > 1 else 1 / end
        return _clip(path, starts, rate, end)
    with _opened(path) as (container, stream):
        packets, rate = _scan(path, container, stream)
    with _opened(path) as (container, stream):
        times = [frame.time for frame in container.decode(stream)]
    if not times:
        raise ValueError(f"{path}: the video is cut or damaged: no frame decodes")
    return _clip(path, times, rate, packets.video_end)


def _has_one_frame_per_packet(container: Any, stream: Any) -> bool:
    """Return whether counting packets counts frames.

    VP8 has hidden frames, and other containers may split fields or start between key frames.
    """
    is_indexed = container.format.name.startswith(("mov", "matroska"))
    return is_indexed and stream.codec_context.name != "vp8"


def _scan(path: Path, container: Any, stream: Any) -> tuple[_Packets, float]:
    """Return the packets and the average rate. A file that is cut raises."""
    packets = _read_packets(container, stream)
    rate = _average_rate(stream, packets.times)
    promised = (container.duration or 0) / 1e6
    ends_early = packets.end > 0 and promised - packets.end > max(_SLACK_SECONDS, 1.5 / rate)
    # An edit list or dropped frames also leave fewer packets than the header counts, but then the
    # index ends inside the file.
    lacks_packets = packets.stored < stream.frames and _index_overruns(stream, path)
    if not packets.times or ends_early or lacks_packets:
        raise ValueError(f"{path}: the video is cut: it ends after {len(packets.times)} frames")
    return packets, rate


def _read_packets(container: Any, stream: Any) -> _Packets:
    times = []
    stored = 0
    video_end = end = 0.0
    for packet in container.demux():
        if packet.size == 0:
            continue
        start = None
        stop = 0.0
        if packet.pts is not None:
            start = float(packet.pts * packet.time_base)
            stop = start + float((packet.duration or 0) * packet.time_base)
        end = max(end, stop)
        if packet.stream.index == stream.index:
            stored += not packet.is_corrupt
            if not packet.is_discard:
                times.append(start)
                video_end = max(video_end, stop)
    return _Packets(times, stored, video_end, end)


def _average_rate(stream: Any, times: Sequence[float | None]) -> float:
    """Return the header's frame rate, or the timestamps' average where they disagree with it."""
    known = [time for time in times if time is not None]
    span = max(known, default=0) - min(known, default=0)
    measured = (len(times) - 1) / span if span else None
    rate = float(stream.average_rate or measured or stream.guessed_rate or 1)
    return measured if measured and abs(measured / rate - 1) > 0.02 else rate


def _clip(path: Path, times: Sequence[float | None], rate: float, end: float) -> Clip:
    """Return the `Clip`. Its rate is constant if no frame is half a frame off an even spacing."""
    frames = len(times)
    if None not in times:
        ordered = np.sort(np.array(times))
        elapsed = ordered - ordered[0]
        even = np.linspace(0, elapsed[-1], frames)
        if np.abs(elapsed - even).max() > 0.5 / rate:
            duration = max(end - ordered[0], elapsed[-1])
            return Clip(path, frames, rate, float(duration), elapsed)
    return Clip(path, frames, rate, frames / rate, None)


def _index_overruns(stream: Any, path: Path) -> bool:
    entries = getattr(stream, "index_entries", None)  # older PyAV has none
    if not entries:
        return True
    return entries[-1].pos + entries[-1].size > path.stat().st_size


def read_frames(
    clip: Clip, indices: Sequence[int], shrink: Callable[[Image.Image], Image.Image]
) -> list[Image.Image]:
    """Return the upright RGB frames at these ascending indices. Each is shrunk as it is read."""
    if animation.is_animation(clip.path):
        frames = animation.frames_at(clip.path, set(indices))
    else:
        frames = _frames_at(clip, set(indices))
    kept = {index: shrink(frame) for index, frame in frames}
    return [kept[index] for index in indices]


def _frames_at(clip: Clip, wanted: Collection[int]) -> Iterator[tuple[int, Image.Image]]:
    last = max(wanted)
    decoded = 0
    with _opened(clip.path) as (container, stream):
        for index, frame in enumerate(container.decode(stream)):
            decoded += 1
            if index in wanted:
                yield index, _as_displayed(frame, stream, clip.path)
            if index == last:
                return
    raise ValueError(
        f"{clip.path}: the video is cut or damaged: {decoded} of {clip.frames} frames decode"
    )


def _as_displayed(frame: Any, stream: Any, path: Path) -> Image.Image:
    """Return a frame as a player shows it: with square pixels, and then turned and mirrored."""
    image = _in_standard_range(frame, stream.codec_context)
    pixel_aspect = stream.sample_aspect_ratio
    if pixel_aspect and pixel_aspect != 1:
        width = max(round(image.width * pixel_aspect), 1)
        check_size(path, width, image.height)
        image = image.resize((width, image.height), Image.Resampling.BICUBIC)
    if (side_data := frame.side_data.get("DISPLAYMATRIX")) is not None:
        matrix = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)
        # The angle follows the frame's top edge, so what is left of a mirror flips it vertically.
        if np.linalg.det(matrix[:2, :2]) < 0:
            image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    return image.rotate(frame.rotation, expand=True)


def _in_standard_range(frame: Any, codec: Any) -> Image.Image:
    if codec.color_trc not in (PQ, HLG):
        return frame.to_image()
    signal = frame.to_ndarray(format="rgb48le")
    return Image.fromarray(tone_map(signal, codec.color_trc, codec.color_primaries))


def frame_pixels(path: Path, formats: str) -> int:
    """Return the pixels in a frame, from the header. Other formats than these are refused."""
    with _opened(path, formats) as (_, stream):
        return stream.codec_context.width * stream.codec_context.height


@contextmanager
def _opened(path: Path, formats: str | None = None) -> Iterator[tuple[Any, Any]]:
    try:
        import av
    except ImportError:
        raise ValueError(f"{path}: reading video needs PyAV: {install_advice('video')}") from None
    # Before version 19, a title that is not UTF-8 would make the whole file unreadable.
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    # A playlist posing as a video must not make FFmpeg fetch anything.
    allowed = {"protocol_whitelist": "file"} | ({"format_whitelist": formats} if formats else {})
    try:
        with av.open(f"file:{path}", container_options=allowed, **lenient) as container:
            cover = av.stream.Disposition.attached_pic
            streams = [s for s in container.streams.video if not s.disposition & cover]
            if not streams:
                raise ValueError(f"{path}: the file has no video stream")
            # An image sequence may store a still picture before its frames.
            stream = next((s for s in streams if s.frames != 1), streams[0])
            codec = stream.codec_context
            if codec is None:
                raise ValueError(f"{path}: PyAV has no decoder for this video's codec")
            check_size(path, max(codec.width, 1), max(codec.height, 1))
            yield container, stream
    except av.FFmpegError as error:
        raise ValueError(
            f"{path}: not a video, or a cut or damaged one ({error.strerror})"
        ) from error
