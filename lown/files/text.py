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
    """Lines with any ending, as ending in a newline. Bad UTF-8 is left for `check_decoded`."""
    with path.open("rb") as raw:
        head = raw.read(4)
    encoding = next((name for mark, name in _MARKS if head.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and head[:2].count(0) == 1:  # UTF-16 with no mark
        encoding = "utf-16-be" if head[0] == 0 else "utf-16-le"
    number = 0
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        try:
            while line := file.readline(MAX_LINE + 1):
                number += 1
                if len(line) > MAX_LINE:
                    raise ValueError(
                        f"{path}, line {number}: longer than {MAX_LINE:,} characters; give one "
                        "request a line, and images as paths"
                    )
                yield line.lstrip("\ufeff")  # joined files have a mark at each seam
        except UnicodeError:
            raise ValueError(
                f"{path}: the file is cut or is not {encoding} text after line {number}"
            ) from None


def check_decoded(text: str) -> None:
    if _UNDECODED.search(text):
        raise ValueError("this is not UTF-8 text: save the file as UTF-8 (in Excel, 'CSV UTF-8')")
