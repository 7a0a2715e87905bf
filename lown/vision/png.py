"""Two things about a PNG's chunks that Pillow does not handle."""

import io
import struct
import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple

from PIL import PngImagePlugin

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_HEAD_BYTES = 8  # a chunk's length and kind
_CHECKSUM_BYTES = 4


class Chunk(NamedTuple):
    """Where a chunk lies in its file, with its head and its checksum."""

    kind: bytes
    start: int
    stop: int


def has_late_exif(file: IO[bytes]) -> bool:
    """Return whether EXIF, or text that may hold it, comes after the pixels."""
    past_pixels = False
    for chunk in _chunks(file):
        if past_pixels and chunk.kind in (b"eXIf", b"iTXt", b"zTXt", b"tEXt"):
            return True
        past_pixels |= chunk.kind == b"IDAT"
    return False


def without_large_metadata(file: IO[bytes]) -> IO[bytes]:
    """Return the file less any profile or note so large that Pillow would refuse the picture."""
    too_large = [chunk for chunk in _chunks(file) if _inflates_too_far(file, chunk)]
    file.seek(0)
    if not too_large:
        return file
    kept = io.BytesIO()
    for chunk in too_large:
        kept.write(file.read(chunk.start - file.tell()))
        file.seek(chunk.stop)
    kept.write(file.read())
    return kept


def _chunks(file: IO[bytes]) -> Iterator[Chunk]:
    start = len(SIGNATURE)
    while True:
        file.seek(start)
        length, kind = struct.unpack(">I4s", file.read(_HEAD_BYTES).ljust(_HEAD_BYTES, b"\0"))
        if kind in (b"IEND", b"\0\0\0\0"):
            return
        stop = start + _HEAD_BYTES + length + _CHECKSUM_BYTES
        yield Chunk(kind, start, stop)
        start = stop


def _inflates_too_far(file: IO[bytes], chunk: Chunk) -> bool:
    if chunk.kind not in (b"iCCP", b"zTXt", b"iTXt"):
        return False
    limit = PngImagePlugin.MAX_TEXT_CHUNK
    file.seek(chunk.start + _HEAD_BYTES)
    # Deflated data is never much longer than what it holds, so this much of it tells.
    body = file.read(min(chunk.stop - file.tell(), 2 * limit))
    after_name = body.partition(b"\0")[2]
    deflated = after_name[1:]  # past the compression method
    if chunk.kind == b"iTXt":  # it also has a flag, a language and a translated name
        deflated = deflated[1:].split(b"\0", 2)[-1]
    try:
        return len(zlib.decompressobj().decompress(deflated, limit)) >= limit
    except zlib.error:  # plain text, or damage that Pillow passes over
        return False
