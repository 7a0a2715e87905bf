"""The lines of a text file, whatever saved it."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

MAX_LINE = 2**24  # characters
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UNDECODED = re.compile("[\udc80-\udcff\0]")


def read_lines(path: Path) -> Iterator[str]:
    """Yield each line with a plain newline at its end. Bad UTF-8 is left for `check_decoded`."""
    for number, line in enumerate(read_pieces(path, MAX_LINE + 1), 1):
        if len(line) > MAX_LINE:
            raise ValueError(
                f"{path}, line {number}: longer than {MAX_LINE:,} characters; give one request a "
                "line, and images as paths"
            )
        yield line


def read_pieces(path: Path, max_length: int) -> Iterator[str]:
    """Yield the lines as `read_lines` does, but one that is over `max_length` in pieces."""
    with path.open("rb") as raw:
        head = raw.read(4)
    encoding = next((name for mark, name in _MARKS if head.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and head[:2].count(0) == 1:  # UTF-16 with no mark
        encoding = "utf-16-be" if head[0] == 0 else "utf-16-le"
    lines_read = 0
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        try:
            while piece := file.readline(max_length):
                lines_read += piece.endswith("\n")
                yield piece.lstrip("\ufeff")  # joined files have a mark at each seam
        except UnicodeError:
            raise ValueError(
                f"{path}: the file is cut or is not {encoding} text after line {lines_read}"
            ) from None


def check_decoded(text: str) -> None:
    is_plain_ascii = text.isascii() and "\0" not in text  # far quicker than the search
    if not is_plain_ascii and _UNDECODED.search(text):
        raise ValueError("this is not UTF-8 text: save the file as UTF-8 (in Excel, 'CSV UTF-8')")
