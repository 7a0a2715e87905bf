"""`name.txt` beside each picture, as training tools expect. No file is ever overwritten."""

import os
from collections.abc import Iterable
from pathlib import Path

from lown.engine.media import media_paths
from lown.files.entries import Entry
from lown.files.outputs import write_atomically
from lown.paths import expanded
from lown.request import Request


def sidecar_paths(entries: Iterable[Entry]) -> dict[str, Path]:
    """By id. Two requests that would share one are refused, since one caption would be wrong."""
    sidecars = {}
    owners: dict[Path, Entry] = {}
    for entry in entries:
        if not isinstance(entry.request, Request):
            continue
        files = media_paths(entry.request)
        if len(files) != 1:
            raise ValueError(
                f"--sidecar needs one file in each request, but {entry.id!r} has {len(files)}"
            )
        file = expanded(files[0])
        sidecar = file.parent.resolve() / f"{file.stem}.txt"
        owner = owners.setdefault(sidecar, entry)
        if owner is not entry:
            raise ValueError(
                f"{owner.id!r} and {entry.id!r} would share the sidecar {sidecar}: rename one, or "
                "leave it out with a glob or a list"
            )
        sidecars[str(entry.id)] = sidecar
    return sidecars


def write_sidecar(path: Path, text: str) -> bool:
    """Returns false if a file with other content is in the way. A kill leaves no half caption."""
    content = text.encode(errors="replace")
    if os.path.lexists(path):
        is_same_size = path.is_file() and path.stat().st_size == len(content)
        return is_same_size and path.read_bytes() == content
    write_atomically(path, [content])
    return True
