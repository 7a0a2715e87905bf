"""One file of rows, on the disk or on the hub: its reader, and the pictures that it names."""

import os
import posixpath
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from lown.errors import one_line
from lown.files.arrow import ARROW_SUFFIXES, arrow_rows
from lown.files.folders import has_media_suffix
from lown.files.tables import TableRow, text_rows
from lown.files.tars import TAR_SUFFIXES, tar_rows
from lown.vision.payloads import path_of

BINARY_SUFFIXES = (*ARROW_SUFFIXES, *TAR_SUFFIXES)


class TableFile:
    """Its suffix tells its format, and the paths in its rows start at its folder.

    Args:
        name: its path or its address.
        top: the input's own folder, or None for a data set of the hub.
    """

    def __init__(self, name: str, top: Path | None) -> None:
        self.name = name
        # A local table of text may have been written for lown. The others were made for any use.
        self.is_data_set = top is None or name.lower().endswith(BINARY_SUFFIXES)
        self._is_remote = "://" in name
        self._folder = Path(name).parent
        self._subfolders = () if top is None else Path(os.path.relpath(self._folder, top)).parts

    def rows(self, key_columns: Collection[str], columns: Collection[str]) -> Iterator[TableRow]:
        """Yield the rows. The arguments are those by which `text_rows` finds a header."""
        if has_media_suffix(self.name):  # a data set with no table has a folder for each class
            yield TableRow(1, {"file_name": Path(self.name).name, "label": self._folder.name})
            return
        with naming_failures(self.name), self._open() as file:
            if self.name.lower().endswith(ARROW_SUFFIXES):
                yield from arrow_rows(file, self.name)
            elif self.name.lower().endswith(TAR_SUFFIXES):
                yield from tar_rows(file)
            else:
                yield from text_rows(file, self.name, key_columns, columns)

    def named_from_top(self, options: dict[str, Any]) -> dict[str, Any]:
        """Return a row's options with its paths as records have them: from the input's folder."""
        if not self._subfolders:
            return options
        return _with_paths(options, partial(posixpath.join, *self._subfolders))

    def located(self, options: dict[str, Any]) -> dict[str, Any]:
        """Return a row's options with paths that can be opened."""
        return _with_paths(options, self._download if self._is_remote else self._local_path)

    def _local_path(self, name: str) -> Path:
        # Windows writes backslashes, which elsewhere could also be part of a name.
        if "\\" in name and not os.path.lexists(self._folder / name):
            name = name.replace("\\", "/")
        return self._folder / name

    def _download(self, name: str) -> Path:
        from datasets.utils.file_utils import cached_path

        address = f"{posixpath.dirname(self.name)}/{name}"
        with naming_failures(address):
            return Path(cached_path(address))

    def _open(self) -> IO[bytes]:
        if not self._is_remote:
            return Path(self.name).open("rb")
        from datasets.utils.file_utils import xopen

        return xopen(self.name, "rb")


def _with_paths(options: dict[str, Any], change: Callable[[str], Any]) -> dict[str, Any]:
    """Return a row's options with `change` applied to each path of its media."""

    def changed(source: Any) -> Any:
        name = path_of(source)
        if not isinstance(name, str) or "://" in name or name.startswith("~/"):
            return source
        return change(name)

    media = {name: options[name] for name in ("images", "video") if name in options}
    return options | {
        name: list(map(changed, value)) if isinstance(value, list) else changed(value)
        for name, value in media.items()
    }


@contextmanager
def naming_failures(name: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # the libraries' errors have no common base
        raise ValueError(f"{name}: {one_line(error, 2000) or type(error).__name__}") from error
