"""Writing files so that nothing is lost: checks before the work, and atomic writes."""

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lown.paths import expanded


def check_outputs(
    outputs: Iterable[Path | None], inputs: Iterable[str | os.PathLike | None]
) -> None:
    """Refuse, before the work, a file that could not be written or would overwrite another."""
    taken = {file_identity(expanded(name)) for name in inputs if name}
    for path in filter(None, outputs):
        if file_identity(path) in taken:
            raise ValueError(
                f"{path}: this file is also an input or another output, and would be overwritten"
            )
        if path.is_dir():
            raise OSError(f"{path}: a folder, not a file")
        if not path.parent.is_dir():
            raise OSError(f"{path}: its folder does not exist")
        taken.add(file_identity(path))


def file_identity(path: Path) -> object:
    """Return a value that is the same for all names of one file, such as a link to it."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    except ValueError:  # no file can have this name, and its own request will say so
        return path
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)


@contextmanager
def naming_failures(path: Path) -> Iterator[None]:
    """Add the file's name to a failed write. The error of a full disk has none."""
    try:
        yield
    except OSError as error:
        raise OSError(f"{path}: cannot be written ({error.strerror or error})") from error


def write_text(path: Path, text: str) -> None:
    with naming_failures(path):
        path.write_text(text, encoding="utf-8", errors="replace")


def write_atomically(path: Path, pieces: Iterable[bytes]) -> None:
    """Write or replace a file all at once, so that a crash or a full disk leaves the old one."""
    # The name is unique, so runs can share a folder, and short, since `path` may be at the limit.
    draft = path.with_name(f".{uuid.uuid4().hex[:16]}.lown")
    try:
        with naming_failures(path):
            with draft.open("xb") as file:
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
            if path.exists():
                shutil.copymode(path, draft)
            draft.replace(path)
    finally:
        with suppress(OSError):  # it is gone, or was never made
            draft.unlink()
