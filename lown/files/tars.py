"""A webdataset's tar as rows. Its files `1.png` and `1.json` are the cells of the row `1`."""

import json
import posixpath
import tarfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import IO, Any

from lown.files.folders import has_media_suffix
from lown.files.tables import TableRow, named_cells

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_TEXT_SUFFIXES = (".txt", ".text", ".cls")


def tar_rows(file: IO[bytes]) -> Iterator[TableRow]:
    for number, (key, files) in enumerate(_samples(file), 1):
        try:
            cells = named_cells(_cells(key, files))
        except (ValueError, RecursionError) as error:
            cells = ValueError(f"the text of the sample {key} cannot be read ({error})")
        yield TableRow(number, cells)


def _samples(file: IO[bytes]) -> Iterator[tuple[str, dict[str, bytes]]]:
    """Yield each key with the content of its files, which need not lie side by side."""
    with tarfile.open(fileobj=file) as tar:
        members = [member for member in tar if not member.isdir() and _key(member.name)]
        # tarfile takes a missing or damaged header for the end, which is a block of zeros.
        assert tar.fileobj is not None
        tar.fileobj.seek(tar.offset)
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise ValueError("the tar is cut short, or damaged")

        num_files = Counter(_key(member.name) for member in members)
        unfinished: dict[str, dict[str, bytes]] = defaultdict(dict)
        for member in members:
            key = _key(member.name)
            content = tar.extractfile(member)
            if content is None or member.name in unfinished[key]:
                raise ValueError(f"{member.name} is in the tar twice, or is not a regular file")
            unfinished[key][member.name] = content.read()
            if len(unfinished[key]) == num_files[key]:
                yield key, unfinished.pop(key)


def _key(name: str) -> str:
    """Return a file's name up to its first dot. A hidden file, or one with no dot, has no key."""
    folder, base = posixpath.split(name)
    stem, dot, _ = base.partition(".")
    return posixpath.join(folder, stem) if stem and dot else ""


def _cells(key: str, files: dict[str, bytes]) -> dict[str, Any]:
    """Return each file under its suffix. The keys of the `.json` file are columns too."""
    cells: dict[str, Any] = {"__key__": key}
    for name, content in sorted(files.items()):
        suffix = name.removeprefix(f"{key}.").lower()
        if has_media_suffix(name):
            cells[suffix] = {"bytes": content, "path": name}
        elif name.lower().endswith(".json"):
            cells[suffix] = json.loads(content)
        elif name.lower().endswith(_TEXT_SUFFIXES):
            cells[suffix] = content.decode("utf-8-sig")
        else:
            cells[suffix] = content
    if isinstance(cells.get("json"), dict):
        cells = cells.pop("json") | cells
    if cells.get("image") is None:  # the picture was moved out of the object, into its own file
        cells.pop("image", None)
    return cells
