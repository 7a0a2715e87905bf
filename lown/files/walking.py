"""The files under a folder, or those that match a glob. Both are found by one walk."""

import fnmatch
import functools
import glob
import os
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path

from lown.files.outputs import file_identity
from lown.paths import expanded

# File servers and operating systems keep thumbnails and deleted files in these.
_SYSTEM_FOLDERS = (
    *("@eadir", "#recycle", "#snapshot", "@recycle", "$recycle.bin", "system volume information"),
    *("__macosx", "lost+found"),
)
_ANY_DEPTH = "**"
OnError = Callable[[Path, OSError], None]


def is_glob(path: Path) -> bool:
    return glob.has_magic(str(path)) and not os.path.lexists(path)


def find_files(name: str | os.PathLike, on_error: OnError | None = None) -> tuple[Path, list[Path]]:
    """Return the folder at which a folder or a glob starts, and its files in sorted order.

    A folder that cannot be read is given to `on_error`. Without that, its error is raised.
    """
    path = expanded(name)
    if not is_glob(path):
        return path, _walk(path, [_ANY_DEPTH, "*"], on_error)
    root = Path()
    for part in path.parts[:-1]:
        if is_glob(root / part):  # a real folder may have brackets in its name
            break
        root /= part
    pattern = list(path.relative_to(root).parts)
    if pattern[-1] == _ANY_DEPTH:
        pattern.append("*")
    return root, _walk(root, pattern, on_error)


def _walk(root: Path, pattern: Sequence[str], on_error: OnError | None) -> list[Path]:
    """Return the files that match. A folder is visited once, however many links lead to it."""
    list_folder = functools.cache(functools.partial(_list_folder, on_error=on_error))
    found = []
    visited = set()
    # Each item is a folder, and the index of the pattern's part that applies in it. Links go to
    # the back, so that a folder is known by its real name where it has one.
    queue = deque([(root, 0)])
    while queue:
        folder, index = queue.popleft()
        visit = (file_identity(folder), index)
        if visit in visited:
            continue
        visited.add(visit)
        part = pattern[index]
        is_last = index == len(pattern) - 1
        if part == _ANY_DEPTH:
            queue.appendleft((folder, index + 1))
        if glob.has_magic(part):
            names = [name for name in list_folder(folder) if _matches(name, part)]
        else:
            names = [part] if os.path.lexists(folder / part) else []
        for name in names:
            path = folder / name
            # Path's own tests raise where a folder's permissions hide its files.
            if not os.path.isdir(path):  # noqa: PTH112
                if is_last:
                    found.append(path)
            elif not is_last:
                enqueue = queue.append if path.is_symlink() else queue.appendleft
                enqueue((path, index if part == _ANY_DEPTH else index + 1))
    return sorted(found)


def _list_folder(folder: Path, on_error: OnError | None) -> list[str]:
    try:
        return sorted(os.listdir(folder))  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []  # a glob that starts here matches nothing
    except OSError as error:
        if on_error is None:
            raise
        on_error(folder, error)
        return []


def _matches(name: str, part: str) -> bool:
    """Return whether a wildcard matches. As in a shell, it passes over hidden names."""
    is_hidden = name.startswith(".") and not part.startswith(".")
    return not is_hidden and name.lower() not in _SYSTEM_FOLDERS and fnmatch.fnmatch(name, part)
