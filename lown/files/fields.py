"""The fields of one row of a request or data file, under their usual names and as values."""

import difflib
import warnings
from collections.abc import Mapping
from typing import Any

from lown.files.folders import has_video_suffix
from lown.request import FIELDS, OPTIONS, check_option_name, read_option, reader_of
from lown.text import readers

_ALIASES = {
    "question": "prompt",
    "messages": "prompt",
    "image": "images",
    "image_path": "images",
    "answers": "answer",
}
PROMPT_COLUMNS = ("prompt", "question")
_MEDIA_COLUMNS = ("image", "images", "image_path", "video")
# Beside one of those, a column with one of these names is only a label.
_FILE_COLUMNS = (
    *("file_name", "filename", "file_names", "file_path", "filepath", "image_file", "image_name"),
    *("image_paths", "img", "img_path", "video_path", "file", "path"),
)
FILE_COLUMNS = _MEDIA_COLUMNS + _FILE_COLUMNS
_KNOWN = (*FIELDS, "id", "answer")
# Data sets that the first release read may have columns of their own by these names, or near them.
_NEWER_OPTIONS = ("accept", "confidence", "top_k", "top_p", "min_pixels", "max_pixels")
_NUMERIC = (readers.WHOLE_NUMBER, readers.NUMBER)


def read_fields(
    fields: Mapping[str, Any], is_text: bool, skipped: set[str] | None
) -> dict[str, Any]:
    """The fields of `Request` that a row gives, and its `answer`.

    An unknown field raises, unless `skipped` is there to collect its name.
    """
    options: dict[str, Any] = {}
    for given, value in _with_file_column(fields).items():
        name = _ALIASES.get(given, given)
        if name in ("id", "metadata") or name.startswith("_") or value is None:
            continue
        is_own_column = skipped is not None and name in _NEWER_OPTIONS and not _fits(name, value)
        if name not in _KNOWN or is_own_column:
            _skip_or_refuse(given[:50], skipped)
            continue
        if name in options:
            raise ValueError(f"{given!r} gives {name} a second time")
        if name == "answer":
            value = readers.text_or_list(value) if is_text else value
        elif is_text or (reader_of(name) in _NUMERIC and isinstance(value, (str, float))):
            value = read_option(name, str(value))  # data frames write 16 as 16.0 in JSON too
        options[name] = value
    return options


def read_answers(given: Any) -> tuple[str, ...]:
    listed = given if isinstance(given, list) else [given]
    for answer in listed:
        is_nan = answer != answer
        if is_nan or not isinstance(answer, (str, int, float)):
            raise ValueError("answer must be text, a number, or a list of them")
    return tuple(str(answer) for answer in listed if answer != "")


def _with_file_column(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """Rename a column such as `file_name` to `images` or `video`, if the row has neither."""
    column = next((name for name in FILE_COLUMNS if fields.get(name) is not None), None)
    if column not in _FILE_COLUMNS:
        return fields
    renamed = dict(fields)
    value = renamed.pop(column)
    is_video = column == "video_path" or (isinstance(value, str) and has_video_suffix(value))
    renamed["video" if is_video else "images"] = value
    return renamed


def _fits(option: str, value: Any) -> bool:
    try:
        OPTIONS[option].check(option, read_option(option, str(value)))
    except ValueError:
        return False
    return True


def _skip_or_refuse(name: str, skipped: set[str] | None) -> None:
    older_names = [known for known in (*_KNOWN, *_ALIASES) if known not in _NEWER_OPTIONS]
    looks_like_typo = difflib.get_close_matches(name, older_names, cutoff=0.8)
    if skipped is not None and not looks_like_typo:
        if name not in skipped:
            skipped.add(name)
            warnings.warn(f"the data's field {name!r} is not used", stacklevel=2)
        return
    try:
        check_option_name(name, [*_KNOWN, "image"])
    except ValueError as error:
        advice = str(error).rpartition(": ")[2]
        raise ValueError(
            f"unknown field {name!r} (start its name with _ to have it skipped): {advice}"
        ) from None
