"""Writing files so that nothing is lost: checks before the work, and atomic writes."""

import codecs
import csv
import itertools
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from lown.files.records import RECORD_OPENING
from lown.paths import expanded

# How each kind of file that lown writes in one go begins, by its usual suffix.
_OPENINGS = {".csv": codecs.BOM_UTF8 + b'"', ".html": b"<!doctype html>", ".svg": b"<svg "}


def check_outputs(
    records: Path | None,
    others: Mapping[str, Path | None],
    inputs: Iterable[str | os.PathLike | None],
) -> None:
    """Refuse, before the work, an output that could not be written or would destroy a file.

    Args:
        records: the file that is appended to. It is checked further when it is opened.
        others: the files that will be replaced, each under the suffix of its kind.
        inputs: the files and folders that are read.
    """
    input_paths = [expanded(name) for name in inputs if name]
    taken = set(map(file_identity, input_paths))
    for path in filter(None, [records, *others.values()]):
        if path.is_dir():
            raise OSError(f"{path}: a folder, not a file")
        if file_identity(path) in taken:
            raise ValueError(
                f"{path}: this file is also an input or another output, and would be overwritten"
            )
        if not path.parent.is_dir():
            raise OSError(f"{path}: its folder does not exist")
        taken.add(file_identity(path))
    for suffix, other in others.items():
        if other and other.is_file() and not _may_replace(other, suffix, input_paths):
            raise ValueError(
                f"{other}: this file holds something else, which would be overwritten: delete it, "
                "or choose another name"
            )


def _may_replace(path: Path, suffix: str, inputs: Iterable[Path]) -> bool:
    """Return whether a file is empty, an earlier output, or by its suffix meant to be one."""
    with path.open("rb") as file:
        head = file.read(100)
    if not head or head.startswith(_OPENINGS[suffix]):
        return True
    real_path = path.resolve()
    if real_path.suffix.lower() != suffix or head.startswith(RECORD_OPENING):
        return False
    # A table in the input's folder, such as metadata.csv, is a part of the data.
    folders_above = set(map(file_identity, real_path.parents))
    return folders_above.isdisjoint(map(file_identity, inputs))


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


def write_csv(path: Path, header: list[str], rows: Iterable[Iterable[object]]) -> None:
    """Write a table. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def safe(cell: object) -> object:
        risky = isinstance(cell, str) and (
            cell.lstrip().startswith(tuple("=+-@")) or cell[:1] in ("\t", "\r")
        )
        return f"'{cell}" if risky else cell

    with (
        naming_failures(path),
        path.open("w", newline="", encoding="utf-8-sig", errors="replace") as file,
    ):
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(
            [*map(safe, row)] for row in itertools.chain([header], rows)
        )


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
