"""The first checks on the name of a file that a user gives."""

import errno
import os
import re
from pathlib import Path

_DATA_URI = re.compile(r"data:([\w.+-]+/[\w.+*-]+|image|video)?(;[^,]{0,200})?,", re.IGNORECASE)
_QUOTED_CHARACTERS = 300


def expanded(name: str | os.PathLike) -> Path:
    """Return the name as a path, with the home folder for a leading ~."""
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own raises on an unknown ~user)


def is_data_uri(name: object) -> bool:
    return isinstance(name, str) and _DATA_URI.match(name) is not None


def existing_file(name: str | os.PathLike) -> Path:
    """Return the path of a regular, non-empty file. A pipe or a device could block for ever."""
    if is_data_uri(name):
        raise ValueError("only an image may be a data URI: save this as a file, and give its path")
    if "://" in str(name):
        raise FileNotFoundError(
            f"{_start_of(name)}: addresses are not fetched; download the file and give its path"
        )
    path = expanded(name)
    try:
        exists = path.exists()
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        exists = False
    if not exists:
        raise FileNotFoundError(f"{_start_of(path)}: no such file")
    if not path.is_file():
        raise OSError(
            f"{path}: {'a folder, not a file' if path.is_dir() else 'not a regular file'}"
        )
    if path.stat().st_size == 0:
        raise ValueError(f"{path}: the file is empty")
    return path


def _start_of(name: str | os.PathLike) -> str:
    """Return a name for a message. A cell that is taken for a path may hold megabytes."""
    text = str(name)
    return text if len(text) <= _QUOTED_CHARACTERS else f"{text[:_QUOTED_CHARACTERS]}..."
