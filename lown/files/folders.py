"""The pictures and videos under a folder, or those that match a glob."""

import itertools
import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from lown.errors import INPUT_ERRORS
from lown.files.entry import Entry, fingerprint
from lown.files.sidecars import owner_of_page_sidecar, sidecar_path
from lown.files.walking import find_files, is_glob
from lown.paths import expanded
from lown.request import Request, applicable_defaults
from lown.vision import pdf
from lown.vision.images import page_sizes
from lown.vision.pages import Page, page_name

PICTURE_SUFFIXES = (
    *(".apng", ".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".j2k", ".jfif", ".jp2"),
    *(".jpe", ".jpeg", ".jpg", ".jxl", ".pbm", ".pdf", ".pgm", ".png", ".pnm", ".ppm", ".qoi"),
    *(".tga", ".tif", ".tiff", ".webp"),
)
VIDEO_SUFFIXES = (
    *(".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts"),
    *(".ogv", ".webm", ".wmv"),
)
# A file with no suffix, as a download may be, is a picture if it is a PDF or one of these.
_COMMON_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF")
_SUFFIXES_SHOWN = 8


@dataclass(frozen=True)
class Listing:
    """The pictures and videos that a folder or a glob stands for."""

    folder: Path
    names: list[str]  # sorted, relative to the folder, and with forward slashes
    other_files: list[Path]  # those of other kinds, less the pictures' sidecars
    unreadable: dict[Path, OSError]  # the folders whose files are not known


def has_video_suffix(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES)


def has_media_suffix(name: str) -> bool:
    return name.lower().endswith(PICTURE_SUFFIXES + VIDEO_SUFFIXES)


def is_media(path: Path) -> bool:
    """Return whether this is a picture or a video. The suffix decides, so a damaged one counts."""
    if path.suffix or not os.path.isfile(path):  # noqa: PTH113 (Path's own raises on a long name)
        return has_media_suffix(path.name)
    try:
        with path.open("rb") as file:
            if file.read(len(pdf.SIGNATURE)) != pdf.SIGNATURE:
                Image.open(file, formats=_COMMON_FORMATS)
        return True
    except Image.UnidentifiedImageError:
        return False
    except (OSError, ValueError, Image.DecompressionBombError):
        return True  # its request will say what is wrong


def is_file_group(name: str | os.PathLike) -> bool:
    """Return whether this is a folder, a glob or one picture, and not a file of rows."""
    path = expanded(name)
    return path.is_dir() or is_glob(path) or (path.is_file() and is_media(path))


def list_media(name: str | os.PathLike) -> Listing:
    """Return the pictures and videos of a folder, of a glob, or of one picture's name."""
    path = expanded(name)
    unreadable: dict[Path, OSError] = {}
    if path.is_file():
        folder, files = path.parent, [path]
    else:
        folder, files = find_files(path, on_error=unreadable.__setitem__)
    media = {file for file in files if is_media(file)}
    if unreadable and not media:
        raise next(iter(unreadable.values()))
    sidecars = {sidecar_path(file) for file in media}
    sidecars |= {file for file in files if owner_of_page_sidecar(file) in media}
    return Listing(
        folder,
        names=sorted(file.relative_to(folder).as_posix() for file in media),
        other_files=[file for file in files if file not in media and file not in sidecars],
        unreadable=unreadable,
    )


def folder_entries(listing: Listing, defaults: Mapping[str, Any]) -> Iterator[Entry]:
    """Yield a request for each picture and video, and for each page of a file that has pages."""
    lines = itertools.count(1)
    image_defaults = applicable_defaults(defaults, None)
    for name in listing.names:
        path = listing.folder / name
        if has_video_suffix(name):
            request = Request(**applicable_defaults(defaults, name), video=path)
            yield _entry(name, next(lines), request, {"video": name})
        elif num_pages := _count_pages(path):
            for number in range(1, num_pages + 1):
                request = Request(**image_defaults, images=[Page(path, number)])
                labels = {"images": [name], "page": number}
                yield _entry(page_name(name, number), next(lines), request, labels)
        else:
            request = Request(**image_defaults, images=[path])
            yield _entry(name, next(lines), request, {"images": [name]})
    for path, error in listing.unreadable.items():
        name = path.relative_to(listing.folder).as_posix()
        problem = ValueError(f"the folder cannot be read ({error.strerror})")
        yield Entry(name, next(lines), name, problem)


def _entry(key: str, line: int, request: Request, labels: Mapping[str, Any]) -> Entry:
    return Entry(key, line, None, request, fingerprint=fingerprint(labels), labels=labels)


def _count_pages(path: Path) -> int:
    try:
        return len(page_sizes(path))
    except INPUT_ERRORS:
        return 0  # its request will say what is wrong


def count_by_suffix(files: Collection[Path]) -> str:
    """Return a count such as "3 .raw, 1 with no suffix"."""
    counts = Counter(file.suffix.lower() or "with no suffix" for file in files)
    shown = [f"{count} {suffix}" for suffix, count in counts.most_common(_SUFFIXES_SHOWN)]
    return ", ".join(shown) + (", and others" if len(counts) > len(shown) else "")
