"""Telling whether a file has changed: by a digest of its content, or by its size and times."""

import functools
import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lown.paths import existing_file

# Some file systems keep times to two seconds, so two writes that close can share one.
_TIMESTAMP_GRAIN_SECONDS = 2


def file_digest(path: Path) -> bytes:
    """Return the SHA-256 of a file. One that is known not to have changed is not read again."""
    status = path.stat()
    if _was_just_written(status):
        return read_digest(path)
    return _remembered_digest(path.absolute(), _version(status))


def hash_file_into(digest: "hashlib._Hash", path: Path) -> None:
    """Add a file's content to a running digest, a piece at a time."""
    with path.open("rb") as file:
        while piece := file.read(2**20):
            digest.update(piece)


class FileVersion:
    """A file as it is now, so that a later reader can tell whether it has changed."""

    def __init__(self, name: str | os.PathLike) -> None:
        self.path = existing_file(name).absolute()
        self._by_content = _was_just_written(self.path.stat())
        self._signature = self._read_signature()

    @contextmanager
    def unchanged(self) -> Iterator[Path]:
        """Yield the path, and raise after the block if the file changed before or during it."""
        try:
            yield self.path
        finally:
            if self._read_signature() != self._signature:
                raise ValueError(
                    f"{self.path}: the file changed while its request waited; give each picture a "
                    "file of its own, or pass it as a PIL image"
                )

    def _read_signature(self) -> object:
        if not self.path.is_file():
            return None
        content = read_digest(self.path) if self._by_content else None
        return _version(self.path.stat()), content


@functools.lru_cache(maxsize=2**16)
def _remembered_digest(path: Path, version: object) -> bytes:
    return read_digest(path)


def read_digest(path: Path) -> bytes:
    """Return the SHA-256 of a file as it is now, whatever its times say."""
    digest = hashlib.sha256()
    hash_file_into(digest, path)
    return digest.digest()


def _was_just_written(status: os.stat_result) -> bool:
    """Return whether another write could leave the file's times as they are."""
    age = time.time() - max(status.st_mtime, status.st_ctime)
    return abs(age) < _TIMESTAMP_GRAIN_SECONDS


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
