"""A request or data file as requests, each with its id and any expected answers."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lown.errors import suggestion
from lown.files.paths import existing_file
from lown.files.tables import read_rows
from lown.option_text import read_option, text_or_list
from lown.request import FIELDS, Request

_ALIASES = {
    "question": "prompt",
    "messages": "prompt",
    "image": "images",
    "image_path": "images",
    "answers": "answer",
}
_KNOWN = (*FIELDS, "id", "answer")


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


def read_entries(name: str | os.PathLike, defaults: Mapping[str, Any]) -> Iterator[Entry]:
    """A row's own options override `defaults`. Its paths are relative to the file."""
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
            options = _read_fields(row.fields, row.is_text)
            answers = _answers(options.pop("answer", []))
            request = Request(**{**defaults, **_located(options, path.parent)})
            yield Entry(key, row.line, request, answers, fingerprint(options))
        except ValueError as error:
            yield Entry(key, row.line, error)
    if number < 0:
        raise ValueError(f"{path}: the file has no requests")


def _read_fields(fields: Mapping[str, Any], is_text: bool) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for given, value in fields.items():
        name = _ALIASES.get(given, given)
        if name in ("id", "metadata") or name.startswith("_") or value is None:
            continue
        if name not in _KNOWN:
            raise ValueError(
                f"unknown field {given[:50]!r} (start its name with _ to have it skipped): "
                f"{suggestion(name, [*_KNOWN, 'image'])}"
            )
        if name in options:
            raise ValueError(f"{given!r} gives {name} a second time")
        if is_text:
            value = text_or_list(value) if name == "answer" else read_option(name, value)
        options[name] = value
    if "prompt" not in options:
        raise ValueError("there is no prompt")
    return options


def _answers(given: Any) -> tuple[str, ...]:
    listed = given if isinstance(given, list) else [given]
    if not all(isinstance(answer, (str, int, float)) for answer in listed):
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
