"""The first checks on any file that a user names."""

import functools
import hashlib
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

# Some file systems keep times to two seconds, so two writes that close can share one.
_TIMESTAMP_GRAIN_SECONDS = 2
_DATA_URI = re.compile(r"data:([\w.+-]+/[\w.+*-]+|image|video)?(;[^,]{0,200})?,", re.IGNORECASE)


def expanded(name: str | os.PathLike) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own raises on an unknown ~user)


def is_data_uri(name: object) -> bool:
    return isinstance(name, str) and _DATA_URI.match(name) is not None


def existing_file(name: str | os.PathLike) -> Path:
    """A regular, non-empty file: reading a pipe or a device could wait for ever."""
    if is_data_uri(name):
        raise ValueError("only an image may be a data URI: save this as a file, and give its path")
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


def file_digest(path: Path) -> bytes:
    """The SHA-256 of its content. A file that is known not to have changed is not read again."""
    status = path.stat()
    if _is_fresh(status):
        return _read_digest(path)
    return _remembered_digest(path.absolute(), _identity(status))


@functools.lru_cache(maxsize=2**16)
def _remembered_digest(path: Path, identity: object) -> bytes:
    return _read_digest(path)


def _read_digest(path: Path) -> bytes:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(2**20):
            digest.update(piece)
    return digest.digest()


def _is_fresh(status: os.stat_result) -> bool:
    """Whether another write could leave the file's times as they are."""
    age = time.time() - max(status.st_mtime, status.st_ctime)
    return abs(age) < _TIMESTAMP_GRAIN_SECONDS


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class FileVersion:
    """A file as it is now, so that a later reader can tell whether it has changed."""

    def __init__(self, name: str | os.PathLike) -> None:
        self.path = existing_file(name).absolute()
        self._by_content = _is_fresh(self.path.stat())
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
        content = _read_digest(self.path) if self._by_content else None
        return _identity(self.path.stat()), content


def check_outputs(
    outputs: Iterable[Path | None], inputs: Iterable[str | os.PathLike | None]
) -> None:
    """Refuse, before the work, a file that could not be written or would overwrite another."""
    taken = {_place(expanded(name)) for name in inputs if name}
    for path in filter(None, outputs):
        if _place(path) in taken:
            raise ValueError(
                f"{path}: this file is also an input or another output, and would be overwritten"
            )
        if path.is_dir():
            raise OSError(f"{path}: a folder, not a file")
        if not path.parent.is_dir():
            raise OSError(f"{path}: its folder does not exist")
        taken.add(_place(path))


def _place(path: Path) -> object:
    """The same for two names of one file: through a link, or in another case."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    except ValueError:  # no file can have this name, and its own request will say so
        return path
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)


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
