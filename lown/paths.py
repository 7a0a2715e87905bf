"""The first checks on any file that a user names."""

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# Some file systems keep times to two seconds, so two writes that close can share one.
_TIMESTAMP_GRAIN_SECONDS = 2


def expanded(name: str | os.PathLike) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own raises on an unknown ~user)


def existing_file(name: str | os.PathLike) -> Path:
    """A regular, non-empty file: reading a pipe or a device could wait for ever."""
    path = expanded(name)
    if "://" in str(name):
        raise FileNotFoundError(
            f"{name}: addresses are not fetched; download the file and give its path"
        )
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file")
    if not path.is_file():
        raise OSError(
            f"{path}: {'a folder, not a file' if path.is_dir() else 'not a regular file'}"
        )
    if path.stat().st_size == 0:
        raise ValueError(f"{path}: the file is empty")
    return path


class FileVersion:
    """A file as it is now, so that a later reader can tell whether it has changed."""

    def __init__(self, name: str | os.PathLike) -> None:
        self.path = existing_file(name).absolute()
        status = self.path.stat()
        age = time.time() - max(status.st_mtime, status.st_ctime)
        self._by_content = abs(age) < _TIMESTAMP_GRAIN_SECONDS
        self._signature = self._read_signature()

    @contextmanager
    def unchanged(self) -> Iterator[Path]:
        """Raises after the block if the file changed before it or during it."""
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
        status = self.path.stat()
        digest = hashlib.sha256()
        if self._by_content:
            with self.path.open("rb") as file:
                while piece := file.read(2**20):
                    digest.update(piece)
        times = (status.st_mtime_ns, status.st_ctime_ns)
        return status.st_ino, status.st_size, times, digest.digest()


def check_outputs(outputs: list[Path | None], inputs: list[Path | None]) -> None:
    """Refuse, before the work, a file that could not be written or would overwrite another."""
    taken = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise ValueError(f"{path}: this file is named twice, and would be overwritten")
        if path.is_dir() or not path.parent.is_dir():
            raise OSError(
                f"{path}: "
                f"{'a folder, not a file' if path.is_dir() else 'its folder does not exist'}"
            )
        taken.add(path.resolve())


@contextmanager
def naming_failures(path: Path) -> Iterator[None]:
    """A failed write, as to a full disk, does not say which file it was."""
    try:
        yield
    except OSError as error:
        raise OSError(f"{path}: cannot be written ({error.strerror or error})") from error


def write_text(path: Path, text: str) -> None:
    with naming_failures(path):
        path.write_text(text, encoding="utf-8", errors="replace")
