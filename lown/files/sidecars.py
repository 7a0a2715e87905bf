"""`name.txt` beside each picture, as training tools expect. No text is ever overwritten."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from lown.engine.media import as_list, media_paths
from lown.files.drafts import remove_stray_drafts
from lown.files.entry import Entry
from lown.files.outputs import write_atomically
from lown.paths import expanded
from lown.request import Request
from lown.vision.pages import Page

_PAGE_SIDECAR = re.compile(r"(.+)\.page\d+\.txt")


def sidecar_path(file: Path, page: int | None = None) -> Path:
    """Return where a file's sidecar goes. A page's keeps the suffix, for a.tif beside a.pdf."""
    return file.parent / (f"{file.name}.page{page}.txt" if page else f"{file.stem}.txt")


def owner_of_page_sidecar(path: Path) -> Path | None:
    """Return the file that this would be a page's sidecar of, or None if its name is not one's."""
    match = _PAGE_SIDECAR.fullmatch(path.name)
    return path.parent / match[1] if match else None


class Sidecars:
    """The sidecars of one run, by the ids of its entries. Each one fails alone.

    `errors` says why an entry has none.
    """

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.paths: dict[str, Path] = {}
        self.errors: dict[str, str] = {}
        for entry in entries:
            if isinstance(entry.request, Request):
                self._place(str(entry.id), entry.request)
        self._fail_clashes()

    def exists(self, key: str) -> bool:
        return key in self.paths and _is_taken(self.paths[key])

    def write(self, key: str, text: str, in_place_of: str | None = None) -> bool:
        """Write an entry's sidecar if it can be. Return false if other text is in the way.

        `in_place_of` is the entry's own earlier answer, which is not in the way.
        """
        if key in self.errors:
            return True
        path = self.paths[key]
        try:
            if _is_taken(path) and not (in_place_of and _holds(path, in_place_of)):
                return _holds(path, text)
            write_atomically(path, [text.encode(errors="replace")])
        except OSError as error:
            self.errors[key] = str(error)
        return True

    def complete(self, texts: Mapping[str, str]) -> None:
        """Remove stray drafts, write those still missing, and warn of any that hold other text."""
        for folder in {path.parent for path in self.paths.values()}:
            remove_stray_drafts(folder)
        keys = [key for key in self.paths if key in texts]
        in_the_way = [self.paths[key] for key in keys if not self.write(key, texts[key])]
        if in_the_way:
            warnings.warn(
                f"{len(in_the_way)} of the sidecars already held other text, and were left as they "
                f"are. The first: {in_the_way[0]}",
                stacklevel=2,
            )

    def _place(self, key: str, request: Request) -> None:
        files = media_paths(request)
        if len(files) != 1:
            self.errors[key] = f"--sidecar needs one file in each request, not {len(files)}"
            return
        pages = [image.number for image in as_list(request.images) if isinstance(image, Page)]
        path = sidecar_path(expanded(files[0]), *pages)
        try:
            self.paths[key] = Path(os.path.realpath(path.parent), path.name)
        except ValueError as error:  # no file can have this name
            self.errors[key] = str(error)

    def _fail_clashes(self) -> None:
        """Fail the entries that would share a sidecar, since it would be wrong for one of them."""
        owners = defaultdict(list)
        for key, path in self.paths.items():
            owners[path].append(key)
        for path, keys in owners.items():
            if len(keys) > 1:
                error = (
                    f"{keys[0]!r} and {keys[1]!r} would share the sidecar {path}: rename one, or "
                    "leave it out with a glob or a list"
                )
                self.errors |= dict.fromkeys(keys, error)


def _is_taken(path: Path) -> bool:
    """Return whether something is there. An empty file, as a crash may leave, does not count."""
    if not os.path.lexists(path):
        return False
    return path.is_symlink() or not path.is_file() or path.stat().st_size > 0


def _holds(path: Path, text: str) -> bool:
    content = text.encode(errors="replace")
    is_same_size = path.is_file() and path.stat().st_size == len(content)
    return is_same_size and path.read_bytes() == content
