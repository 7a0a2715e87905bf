"""Writing files so that nothing is lost: checks before the work, and atomic writes."""

import codecs
import csv
import io
import itertools
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from lown.files.drafts import drafting_in
from lown.paths import expanded

# Tells from a file's opening text whether it is an earlier output of one kind.
IsOwn = Callable[[str], bool]
_OPENING_CHARACTERS = 2**16  # enough for a header that names a schema's fields


def check_outputs(
    records: Path | None,
    others: Sequence[tuple[Path | None, IsOwn]],
    inputs: Iterable[str | os.PathLike | None],
) -> None:
    """Refuse, before the work, an output that could not be written or would destroy a file.

    Args:
        records: the file that is appended to. It is checked further when it is opened.
        others: the files that will be written whole. Each may replace only its own kind.
        inputs: the files and folders that are read.
    """
    taken = {file_identity(expanded(name)) for name in inputs if name}
    for path in filter(None, [records, *(other for other, _ in others)]):
        if path.is_dir():
            raise OSError(f"{path}: a folder, not a file")
        if file_identity(path) in taken:
            raise ValueError(
                f"{path}: this file is also an input or another output, and would be overwritten"
            )
        if not path.parent.is_dir():
            raise OSError(f"{path}: its folder does not exist")
        taken.add(file_identity(path))
    for other, is_own in others:
        if other and other.exists() and not os.access(other, os.W_OK):
            raise OSError(f"{other}: the file is read-only")
        if other and other.is_file() and not _may_replace(other, is_own):
            raise ValueError(
                f"{other}: this file holds something else, which would be overwritten: delete it, "
                "or choose another name"
            )


def _may_replace(path: Path, is_own: IsOwn) -> bool:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        opening = file.read(_OPENING_CHARACTERS)
    return not opening or is_own(opening)


def csv_header(opening: str) -> list[str]:
    """Return the names in a table's first line, also after a spreadsheet has saved it again."""
    separator = re.search("[,;\t]", opening)  # the first name of lown's tables holds none
    try:
        return next(csv.reader(io.StringIO(opening), delimiter=separator[0] if separator else ","))
    except csv.Error:  # as Python 3.10 says of a zero byte
        return []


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
    _write_whole(path, [text.encode(errors="replace")])


def write_csv(path: Path, header: list[str], rows: Iterable[Iterable[object]]) -> None:
    """Write a table. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def safe(cell: object) -> object:
        risky = isinstance(cell, str) and (
            cell.lstrip().startswith(tuple("=+-@")) or cell[:1] in ("\t", "\r")
        )
        return f"'{cell}" if risky else cell

    def encoded(row: Iterable[object]) -> bytes:
        line = io.StringIO()
        csv.writer(line, quoting=csv.QUOTE_NONNUMERIC).writerow(map(safe, row))
        return line.getvalue().encode(errors="replace")

    _write_whole(path, itertools.chain([codecs.BOM_UTF8, encoded(header)], map(encoded, rows)))


def _write_whole(path: Path, pieces: Iterable[bytes]) -> None:
    """Write a file that the user named, which may be a link, a pipe or a device."""
    if path.exists() and not path.is_file():
        with naming_failures(path), path.open("wb") as stream:
            stream.writelines(pieces)
    else:
        write_atomically(path.resolve() if path.is_symlink() else path, pieces)


def write_atomically(path: Path, pieces: Iterable[bytes]) -> None:
    """Write or replace a file all at once, so that a crash or a full disk leaves the old one."""
    # The name is unique, so runs can share a folder, and short, since `path` may be at the limit.
    draft = path.with_name(f".{uuid.uuid4().hex[:16]}.lown")
    try:
        with naming_failures(path), drafting_in(path.parent):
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
