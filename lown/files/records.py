"""The format of answer and evaluation records: JSON Lines, each line complete in itself."""

import json
from collections.abc import Iterable, Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from lown_kernels import __version__

FORMAT_VERSION = 2
Record = dict[str, Any]
RECORD_OPENING = b'{"format_version": '
_REQUIRED_FIELDS = {"format_version", "kind", "id", "settings"}
_LONGEST_RECORD = 2**26


def versions() -> dict[str, str]:
    return {
        "lown": __version__,
        **{name: metadata.version(name) for name in ("torch", "transformers")},
    }


def encode(record: Mapping[str, Any]) -> bytes:
    """Return a record as a line. A value of a data set's metadata, such as a date, becomes text."""
    return json.dumps({"format_version": FORMAT_VERSION, **record}, default=str).encode() + b"\n"


def as_stored(value: object) -> Any:
    """Return a value as a record holds it. JSON has no NaN and no infinity, so they become null."""
    return json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)


def _is_cut(line: bytes, follows_record: bool) -> bool:
    """Return whether a line is half a record, as a kill leaves, or has a power cut's zeros."""
    if follows_record and b"\0" in line:
        return True
    written = line.rstrip(b"\0")
    opens_as_record = written.startswith(RECORD_OPENING) or RECORD_OPENING.startswith(written)
    return opens_as_record and not line.endswith((b"\n", b"\r"))


def _decode(path: Path, lines: Iterable[bytes]) -> Iterator[Record]:
    """Yield the records. A line that was cut as it was written is skipped, and any other raises."""
    follows_record = False
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            if _is_cut(line, follows_record):
                continue
            record = None
        if not isinstance(record, dict) or not _REQUIRED_FIELDS.issubset(record):
            raise ValueError(
                f"{path}, line {number}: not one of lown's records; the file was left as it is, so "
                "choose another"
            )
        if record["format_version"] not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"{path}, line {number}: format version {record['format_version']!r} needs a newer "
                "lown"
            )
        follows_record = True
        yield record


def read_records(path: Path) -> Iterator[Record]:
    with path.open("rb") as file:
        pieces = iter(lambda: file.readline(_LONGEST_RECORD), b"")
        # Split at carriage returns too, or a file with those alone would pass for one cut line.
        yield from _decode(path, (line for piece in pieces for line in piece.splitlines(True)))


def answer_length(record: Record) -> int:
    """Return the answer's tokens less any suffix, which follows the last position written."""
    positions = (step["positions"][-1] for step in record["trace"])
    return min(len(record["tokens"]), 1 + max(positions, default=-1))
