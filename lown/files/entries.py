"""A file of requests, or a folder of pictures, as requests with their ids and expected answers."""

import hashlib
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lown.engine.media import as_list, lift_media
from lown.files.fields import FILE_COLUMNS, PROMPT_COLUMNS, read_answers, read_fields
from lown.files.folders import has_video_suffix, list_media, names_media
from lown.files.tables import Row, read_rows
from lown.paths import existing_file
from lown.request import Request
from lown.vision.payloads import path_of

_HOW_TO_GIVE_A_PROMPT = 'as in: lown generate "Describe the image." --input ...'


class NoPromptError(ValueError):
    """A row has no prompt, and none was given for all rows."""


@dataclass(frozen=True)
class Entry:
    """One row of a file, or one picture of a folder."""

    id: str | int
    line: int  # for a folder, the picture's place in the sorted list, from 1
    request: Request | ValueError
    answers: tuple[str, ...] = ()
    fingerprint: str = ""  # of what the row asks, so that a resumed run can tell an edit
    # What its record carries along: `images` or `video` as the row names them, and `metadata`.
    labels: Mapping[str, Any] = field(default_factory=dict)


def fingerprint(content: object) -> str:
    text = json.dumps(content, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def read_entries(
    name: str | os.PathLike, defaults: Mapping[str, Any], is_data_set: bool = False
) -> Iterator[Entry]:
    """A row's own fields override `defaults`, which may hold a prompt. Paths start at its file.

    A data set may have other fields, which get a warning unless they look like typos.
    """
    if names_media(name):
        return _folder_entries(name, defaults)
    return _file_entries(existing_file(name), defaults, is_data_set)


def _folder_entries(source: str | os.PathLike, defaults: Mapping[str, Any]) -> Iterator[Entry]:
    listing = list_media(source)
    if "prompt" not in defaults:
        raise ValueError(f"{source}: pictures need a prompt, {_HOW_TO_GIVE_A_PROMPT}")
    for line, name in enumerate(listing.names, 1):
        path = listing.folder / name
        if has_video_suffix(name):
            labels: dict[str, Any] = {"video": name}
            request = Request(**_applicable(defaults, name), video=path)
        else:
            labels = {"images": [name]}
            request = Request(**_applicable(defaults, None), images=[path])
        yield Entry(name, line, request, (), fingerprint(labels), labels)


def _file_entries(path: Path, defaults: Mapping[str, Any], is_data_set: bool) -> Iterator[Entry]:
    reader = _RowReader(path.parent, defaults, is_data_set)
    entry = None
    for number, row in enumerate(read_rows(path, PROMPT_COLUMNS, FILE_COLUMNS)):
        entry = reader.read(number, row)
        yield entry
    if entry is None:
        raise ValueError(f"{path}: the file has no requests")
    if "prompt" in defaults and not reader.took_default_prompt:
        warnings.warn(f"the prompt is not used, since the rows of {path} have theirs", stacklevel=2)


class _RowReader:
    """Turns one file's rows into entries. It remembers their ids, so that none is used twice."""

    def __init__(self, folder: Path, defaults: Mapping[str, Any], is_data_set: bool) -> None:
        self.took_default_prompt = False
        self._folder = folder
        self._defaults = defaults
        self._skipped: set[str] | None = set() if is_data_set else None
        self._first_lines: dict[str, int] = {}

    def read(self, number: int, row: Row) -> Entry:
        if isinstance(row.fields, ValueError):
            return Entry(number, row.line, row.fields)
        key: str | int = number
        labels = {}
        if row.fields.get("metadata") is not None:
            labels["metadata"] = row.fields["metadata"]
        try:
            given_id = _checked_id(row.fields.get("id"))
            key = number if given_id is None else given_id
            options = read_fields(row.fields, row.is_text, self._skipped)
            answers = read_answers(options.pop("answer", []))
            written = self._as_written(options)
            labels = _file_names(written) | labels
            if given_id is None and "prompt" not in options:
                key = self._id_from_file(labels) or number
            self._claim(key, row.line)
            request = replace(
                written,
                images=_located(written.images, self._folder),
                video=_located(written.video, self._folder),
            )
            return Entry(key, row.line, request, answers, fingerprint(options), labels)
        except ValueError as error:
            self._first_lines.setdefault(str(key), row.line)
            return Entry(key, row.line, error, labels=labels)

    def _as_written(self, options: Mapping[str, Any]) -> Request:
        """With the defaults filled in, and with its paths as the row spells them."""
        if "prompt" not in options:
            if "prompt" not in self._defaults:
                raise NoPromptError(
                    "there is no prompt: add that field, or give one for all rows, "
                    f"{_HOW_TO_GIVE_A_PROMPT}"
                )
            self.took_default_prompt = True
            if not options.get("images") and not options.get("video"):
                raise ValueError("there is no prompt, image or video")
        own = lift_media(Request(**{"prompt": self._defaults.get("prompt"), **options}))
        applicable = _applicable(self._defaults, own.video)
        return replace(own, **{name: applicable[name] for name in applicable.keys() - options})

    def _id_from_file(self, labels: Mapping[str, Any]) -> str | None:
        """In a list of files, a row is known by its file, unless an earlier row is."""
        names = as_list(labels.get("images")) + as_list(labels.get("video"))
        return names[0] if len(names) == 1 and names[0] not in self._first_lines else None

    def _claim(self, key: str | int, line: int) -> None:
        if str(key) in self._first_lines:
            first_line = self._first_lines[str(key)]
            raise ValueError(f"the id {key!r} is already that of line {first_line}")
        self._first_lines[str(key)] = line


def _checked_id(given: object) -> str | int | None:
    if given is None or (isinstance(given, (str, int)) and not isinstance(given, bool)):
        return given
    raise ValueError("id must be text or a whole number")


def _applicable(defaults: Mapping[str, Any], video: object) -> dict[str, Any]:
    """Among both images and videos, each request takes only the defaults for its kind."""
    others = [] if video is None else ["image_mode", "min_pixels", "max_pixels"]
    if not isinstance(video, str):
        others += ["max_frames", "fps", "time_instruction"]
    return {name: value for name, value in defaults.items() if name not in others}


def _file_names(request: Request) -> dict[str, Any]:
    """A picture that the row holds itself, as a data URI, has None for a name."""
    names: dict[str, Any] = {}
    if images := as_list(request.images):
        names["images"] = [path_of(image) for image in images]
    if isinstance(request.video, list):
        names["video"] = [path_of(frame) for frame in request.video]
    elif request.video is not None:
        names["video"] = path_of(request.video)
    return names


def _located(media: Any, folder: Path) -> Any:
    if isinstance(media, list):
        return [each if isinstance(each, list) else _located(each, folder) for each in media]
    name = path_of(media)
    if not isinstance(name, str) or "://" in name or name.startswith("~/"):
        return media
    # Windows writes backslashes, which elsewhere could also be part of a name.
    if "\\" in name and not os.path.lexists(folder / name):
        name = name.replace("\\", "/")
    return folder / name
