"""The pictures and videos under a folder, or those that match a glob."""

import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from lown.paths import expanded

PICTURE_SUFFIXES = (
    *(".apng", ".avif", ".bmp", ".gif", ".heic", ".heif", ".j2k", ".jfif", ".jp2", ".jpe"),
    *(".jpeg", ".jpg", ".jxl", ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".qoi", ".tga", ".tif"),
    *(".tiff", ".webp"),
)
VIDEO_SUFFIXES = (
    *(".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts"),
    *(".ogv", ".webm", ".wmv"),
)
# A file with no suffix, as a download may be, is a picture if it has one of these formats.
_COMMON_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")


@dataclass(frozen=True)
class Listing:
    """The pictures and videos that a folder or a glob stands for."""

    folder: Path
    names: list[str]  # sorted, relative to the folder, and with forward slashes


def has_video_suffix(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES)


def has_media_suffix(name: str) -> bool:
    return name.lower().endswith(PICTURE_SUFFIXES + VIDEO_SUFFIXES)


def is_media(path: Path) -> bool:
    """By its suffix, so that a damaged picture is reported and not skipped."""
    if path.suffix or not os.path.isfile(path):  # noqa: PTH113 (Path's own raises on a long name)
        return has_media_suffix(path.name)
    try:
        with Image.open(path, formats=_COMMON_FORMATS):
            return True
    except Image.UnidentifiedImageError:
        return False
    except (OSError, ValueError, Image.DecompressionBombError):
        return True  # its request will say what is wrong


def names_media(name: str | os.PathLike) -> bool:
    """Whether this is a folder, a glob or one picture, and not a file of requests."""
    path = expanded(name)
    return path.is_dir() or _is_glob(path) or (path.is_file() and is_media(path))


def list_media(name: str | os.PathLike) -> Listing:
    """Hidden files and folders are skipped, and so are files of other kinds."""
    path = expanded(name)
    if path.is_dir():
        folder, found = path, list(_walk(path))
    elif _is_glob(path):
        folder, pattern = _split_glob(path)
        matches = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207 (skips hidden)
        found = [folder / match for match in set(matches) if not (folder / match).is_dir()]
    else:
        folder, found = path.parent, [path]
    names = sorted(file.relative_to(folder).as_posix() for file in found if is_media(file))
    if not names:
        raise ValueError(f"{path}: there is no picture or video among its {len(found)} files")
    return Listing(folder, names)


def _is_glob(path: Path) -> bool:
    return glob.has_magic(str(path)) and not path.exists()


def _split_glob(path: Path) -> tuple[Path, str]:
    """The folder that it starts in, which may have brackets in its name, and the pattern."""
    folder = Path()
    for part in path.parts[:-1]:
        if _is_glob(folder / part):
            break
        folder /= part
    return folder, str(path.relative_to(folder))


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Links are followed, except to a folder that is being walked."""
    if folder.resolve() in above:
        return
    for path in folder.iterdir():
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from _walk(path, (*above, folder.resolve()))
        else:
            yield path
