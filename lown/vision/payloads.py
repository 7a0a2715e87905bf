"""How programs hold an image file: bytes, an open file, a data URI, a dataset cell."""

import base64
import os
import reprlib
import threading
from collections.abc import Mapping
from typing import IO, Any
from urllib.parse import unquote_to_bytes

from lown.paths import is_data_uri
from lown.vision.pages import Page

MAX_BYTES = 2**30
_PIECE_BYTES = 2**20
# Threads that share an open file share its position too.
_reading = threading.Lock()


def unwrap(source: Any) -> Any:
    """Return the bytes of an image file that is held in memory, or a data set cell's path.

    A path, a page, a PIL image and an array are returned as they are.
    """
    if isinstance(source, Mapping):
        source = _dataset_cell(source)
    if isinstance(source, (bytearray, memoryview)):
        return bytes(source)
    if is_data_uri(source):
        return decode_data_uri(source)
    if hasattr(source, "read") and not isinstance(source, os.PathLike):
        return _read_whole(source)
    return source


def path_of(source: Any) -> str | os.PathLike | None:
    """Return the file that an image or a video is read from, or None if it is in memory."""
    if isinstance(source, Page):
        source = source.file
    if isinstance(source, str):
        return None if is_data_uri(source) else source
    if isinstance(source, Mapping) and source.get("bytes") is None:
        source = source.get("path")
    is_path = isinstance(source, (str, os.PathLike)) and not is_data_uri(source)
    return source if is_path else None


def decode_data_uri(uri: str) -> bytes:
    """Return the content of "data:image/png;base64,...". The type that it claims is not used."""
    header, _, body = uri.partition(",")
    if not header.lower().endswith(";base64"):
        return unquote_to_bytes(body)
    try:
        return base64.b64decode(body.replace("\r", "").replace("\n", ""), validate=True)
    except ValueError:
        raise ValueError(
            f"the data URI {reprlib.repr(uri)} is not valid base64: it needs the standard "
            "alphabet, and its padding"
        ) from None


def _dataset_cell(cell: Mapping) -> Any:
    """Return the bytes of an image cell of the `datasets` library, or else its path."""
    content = cell.get("bytes")
    if isinstance(content, (bytes, bytearray, memoryview)):
        return content
    if path := path_of(cell):
        return path
    raise ValueError(
        f'an image in a dict is {{"bytes": b"..."}} or {{"path": "..."}}, not {reprlib.repr(cell)}'
    )


def _read_whole(file: IO[bytes]) -> bytes:
    """Return an open file's bytes from its start, and put its position back for the next use."""
    if getattr(file, "closed", False):
        raise ValueError("the image's file is closed: pass its path, or its bytes")
    with _reading:
        if not (hasattr(file, "seekable") and file.seekable()):
            return _read_rest(file)
        position = file.tell()
        file.seek(0)
        try:
            return _read_rest(file)
        finally:
            file.seek(position)


def _read_rest(file: IO[bytes]) -> bytes:
    if isinstance(file.read(0), str):
        raise ValueError('the image\'s file is open as text: open it with "rb"')
    content = bytearray()
    while piece := file.read(_PIECE_BYTES):
        content += piece
        if len(content) > MAX_BYTES:
            raise ValueError(f"an open file may hold at most {MAX_BYTES:,} bytes: pass its path")
    return bytes(content)
