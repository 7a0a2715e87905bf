"""A request or data file as requests, each with its id and any expected answers."""

import difflib
import hashlib
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lown.errors import suggestion
from lown.files.tables import read_rows
from lown.paths import existing_file
from lown.request import FIELDS, Request, read_option, reader_of
from lown.text import readers

_ALIASES = {
    "question": "prompt",
    "messages": "prompt",
    "image": "images",
    "image_path": "images",
    "answers": "answer",
}
_KNOWN = (*FIELDS, "id", "answer")
_NUMERIC = (readers.WHOLE_NUMBER, readers.NUMBER)


@dataclass(frozen=True)
class Entry:
    id: str | int  # as given, or the entry's number from 0
    line: int
    request: Request | ValueError
    answers: tuple[str, ...] = ()
    fingerprint: str = ""  # of what the row asks, so that a resumed run can tell an edit


def fingerprint(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[
        :16
    ]


def read_entries(
    name: str | os.PathLike, defaults: Mapping[str, Any], is_data_set: bool = False
) -> Iterator[Entry]:
    """A row's own options override `defaults`. Its paths are relative to the file.

    A data set may have other fields, which get a warning unless they look like typos.
    """
    skipped: set[str] | None = set() if is_data_set else None
    path, number = existing_file(name), -1
    first_line: dict[str, int] = {}
    for number, row in enumerate(read_rows(path, ("prompt", "question"))):
        key: str | int = number
        try:
            if isinstance(row.fields, ValueError):
                raise row.fields
            given = row.fields.get("id")
            if given is not None and (isinstance(given, bool) or not isinstance(given, (str, int))):
                raise ValueError("id must be text or a whole number")
            key = number if given is None else given
            if str(key) in first_line:
                raise ValueError(f"the id {key!r} is already that of line {first_line[str(key)]}")
            first_line[str(key)] = row.line
            options = _read_fields(row.fields, row.is_text, skipped)
            answers = _answers(options.pop("answer", []))
            request = Request(**_applicable(defaults, options) | _located(options, path.parent))
            yield Entry(key, row.line, request, answers, fingerprint(options))
        except ValueError as error:
            yield Entry(key, row.line, error)
    if number < 0:
        raise ValueError(f"{path}: the file has no requests")


def _read_fields(
    fields: Mapping[str, Any], is_text: bool, skipped: set[str] | None
) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for given, value in fields.items():
        name = _ALIASES.get(given, given)
        if name in ("id", "metadata") or name.startswith("_") or value is None:
            continue
        if name not in _KNOWN:
            if skipped is None or difflib.get_close_matches(
                name[:50], [*_KNOWN, *_ALIASES], cutoff=0.8
            ):
                raise ValueError(
                    f"unknown field {given[:50]!r} (start its name with _ to have it skipped): "
                    f"{suggestion(name, [*_KNOWN, 'image'])}"
                )
            if name not in skipped:
                skipped.add(name)
                warnings.warn(f"the data's field {given[:50]!r} is not used", stacklevel=2)
            continue
        if name in options:
            raise ValueError(f"{given!r} gives {name} a second time")
        if name == "answer":
            value = readers.text_or_list(value) if is_text else value
        elif is_text or (reader_of(name) in _NUMERIC and isinstance(value, (str, float))):
            value = read_option(name, str(value))  # data frames write 16 as 16.0 in JSON too
        options[name] = value
    if "prompt" not in options:
        raise ValueError("there is no prompt")
    return options


def _applicable(defaults: Mapping[str, Any], row: Mapping[str, Any]) -> dict[str, Any]:
    """In a file of both images and videos, each row takes only the defaults for its kind."""
    others = ["image_mode"] if "video" in row else []
    if not isinstance(row.get("video"), str):
        others += ["max_frames", "fps", "time_instruction"]
    return {name: value for name, value in defaults.items() if name not in others}


def _answers(given: Any) -> tuple[str, ...]:
    listed = given if isinstance(given, list) else [given]
    if not all(isinstance(answer, (str, int, float)) and answer == answer for answer in listed):
        raise ValueError("answer must be text, a number, or a list of them")
    return tuple(str(answer) for answer in listed if answer != "")


def _located(options: dict[str, Any], folder: Path) -> dict[str, Any]:
    def locate(name: Any) -> Any:
        if isinstance(name, list):
            return [locate(each) if isinstance(each, str) else each for each in name]
        if not isinstance(name, str) or "://" in name or name.startswith("~/"):
            return name
        # Windows writes backslashes, which elsewhere could also be part of a name.
        as_given = folder / name
        return (
            as_given if "\\" not in name or as_given.exists() else folder / name.replace("\\", "/")
        )

    return {
        name: locate(value) if name in ("images", "video") else value
        for name, value in options.items()
    }
