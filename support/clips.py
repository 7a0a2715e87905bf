"""Real video files, in which each frame's grey level tells its number."""

import struct
from fractions import Fraction

import av
import numpy as np

CODECS = {".mp4": "libx264", ".webm": "libvpx-vp9", ".avi": "mpeg4"}


def write_clip(path, frames, rate=10, times=None, size=(64, 48), codec=None, tags=(), **muxer):
    """`times` are in milliseconds. The top left corner is red."""
    with av.open(str(path), "w", container_options=muxer) as container:
        stream = container.add_stream(codec or CODECS[path.suffix], rate=rate)
        stream.width, stream.height = size
        for name, value in dict(tags).items():
            setattr(stream.codec_context, name, value)
        unit = Fraction(1, 1000 if times else rate)
        stream.codec_context.time_base = unit
        for index in range(frames):
            pixels = np.full((size[1], size[0], 3), 8 + 4 * (index % 60), np.uint8)
            pixels[:16, :16] = (255, 0, 0)
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = times[index] if times else index, unit
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def frame_number(image):
    return round((image.getpixel((image.width // 2, image.height // 2))[1] - 8) / 4 + 0.25)


def turn_clockwise(path):
    """Set an MP4's display matrix as a phone held upright does."""
    content = bytearray(path.read_bytes())
    start = content.index(b"tkhd") + 44
    content[start : start + 36] = struct.pack(">9i", 0, 1 << 16, 0, -(1 << 16), 0, 0, 0, 0, 1 << 30)
    path.write_bytes(content)
    return path
