"""Which of a row's columns gives which of our fields. Fixed names decide, or the user does."""

import functools
import itertools
import re
import shlex
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from lown.engine.media import as_list
from lown.errors import check_choice, near_miss, notify
from lown.files.choices import LETTERS, is_missing
from lown.files.folders import has_media_suffix
from lown.files.tables import column_name
from lown.request import OPTIONS, OTHER_NAMES

# In a row with no other picture, one of these names an image or a video, as its suffix says.
_FILE_NAMES = (
    *("file_name", "filename", "file_names", "file_path", "filepath", "image_file", "image_name"),
    *("image_paths", "img", "img_path", "video_path", "file", "path"),
)
_NAMES = {
    "prompt": ("prompt", "question", "messages", "conversations"),
    "images": ("images", "image", "image_path"),
    "video": ("video",),
    "answer": ("answer", "answers"),
    "choices": ("choices", "options"),
    **{name: (name,) for name in ("hint", "id", "metadata", *OPTIONS)},
}
_FIELD_OF = {name: field for field, names in _NAMES.items() for name in names}
_MEDIA_NAMES = {*_NAMES["images"], "video", *_FILE_NAMES}
_CHOICE_PREFIXES = ("", "choice_", "option_", "choice", "option")  # a letter follows
_MAX_NAME_LENGTH = 50  # in a message
_MAX_NAMES_LISTED = 40


class Columns:
    """Finds our fields among a row's columns. What it remembers serves only its messages.

    Args:
        renames: the user's own choice of a column for a field. An empty name leaves it out.
        is_scored: the rows are data to score, so they may have any other column.
    """

    def __init__(self, renames: Mapping[str, str], is_scored: bool) -> None:
        self._renames = {
            _FIELD_OF[check_choice("field for --column", ours, _FIELD_OF)]: column_name(theirs)
            for ours, theirs in renames.items()
        }
        # A column that labels the records may still be the picture, or the question.
        self._taken = {
            name for field, name in self._renames.items() if field not in ("id", "metadata")
        }
        self._is_answer_plural = "answers" in renames
        self._is_scored = is_scored
        self._seen: dict[str, None] = {}
        self._reported: set[str] = set()
        # A table's header has one of the first, and may have any of the second.
        self.key_names = {*_NAMES["prompt"], *_MEDIA_NAMES, *filter(None, self._renames.values())}
        self.known_names = {*self.key_names, *_FIELD_OF}

    def pick(self, row: Mapping[str, Any], is_data_set: bool) -> dict[str, Any]:
        """Return the values of a row's fields, among which are "file" and the plural "answers".

        Args:
            is_data_set: a column with an option's name is the data's own, unless the user names it.
        """
        self._seen |= dict.fromkeys(row)
        filled = {name: cell for name, cell in row.items() if not is_missing(cell)}
        free = {name: cell for name, cell in filled.items() if name not in self._taken}

        columns = {field: [name] for field, name in self._renames.items() if name in filled}
        for name in free:
            field = _FIELD_OF.get(name)
            is_own_column = is_data_set and field in OPTIONS
            if field and field not in self._renames and not is_own_column:
                columns.setdefault(field, []).append(name)
        if len(columns.get("images", ())) > 1 and "image_path" in columns["images"]:
            columns["images"].remove("image_path")  # beside a picture, it is only a label
        if "images" not in self._renames and "video" not in columns:
            columns = _with_pictures(columns, row, free)
        fields = {field: _value(field, names, row) for field, names in columns.items()}
        is_plural = columns.get("answer") == ["answers"] and "answer" not in self._renames
        if "answer" in fields and (is_plural or self._is_answer_plural):
            fields["answers"] = fields.pop("answer")
        if "choices" not in columns and "choices" not in self._renames:
            columns["choices"] = _choice_columns(row.keys() - self._taken)
            if columns["choices"]:
                fields["choices"] = [row[name] for name in columns["choices"]]

        if self._is_scored:
            self._report_options(fields)
        used = {"index", *itertools.chain(*columns.values())}
        for name in free:
            if name not in used and not name.startswith("_"):
                self._check_unused(name, row, fields, is_data_set)
        return fields

    def report_unused(self, name: str, reason: str = "") -> None:
        """Warn, once for the input, that a column is not used."""
        if name not in self._reported:
            self._reported.add(name)
            shown = name[:_MAX_NAME_LENGTH]
            warnings.warn(f"the data's field {shown!r} is not used{reason}", stacklevel=2)

    def check_seen(self, needs_pictures: bool) -> None:
        """Refuse a column that the user named and no row has had, or a lack of pictures."""
        for field, column in self._renames.items():
            if column and column not in self._seen:
                raise ValueError(f"there is no column {column!r} for {field}: {_list(self._seen)}")
        is_settled = "images" in self._renames or not _MEDIA_NAMES.isdisjoint(self._seen)
        if needs_pictures and not is_settled:
            raise ValueError(_no_image(self._seen))

    def _report_options(self, fields: Iterable[str]) -> None:
        """Say, once for the input, which columns of the data change how it is decoded."""
        for name in fields:
            if name in OPTIONS and name not in self._renames and name not in self._reported:
                self._reported.add(name)
                notify(f"The column {name!r} sets that option. To skip it, give --column {name}=")

    def _check_unused(
        self, name: str, row: Mapping[str, Any], fields: Collection[str], is_data_set: bool
    ) -> None:
        """Refuse a column without which another question would be asked, and warn of any other."""
        if self._renames.get(_FIELD_OF.get(name, "")) == "":
            return  # the user left it out
        is_request_file = not self._is_scored and not is_data_set
        meant = _misspelt(name[:_MAX_NAME_LENGTH], with_options=is_request_file)
        if meant and not {*_NAMES[_FIELD_OF[meant]]} & {*fields, *self._renames}:
            raise ValueError(
                f"unknown field {name!r}: did you mean {meant!r}? If not, give "
                f"--column {meant}=, or start its name with _"
            )
        has_choices = "choices" in fields or "choices" in self._renames
        if not has_choices and re.fullmatch(r"(answer_)?(choice|option)s?_?\d*", name):
            raise ValueError(
                f"{name!r} seems to hold choices: name a list of them with --column choices=NAME, "
                "call their columns A, B and so on, or leave them out with --column choices="
            )
        chosen = self._renames.get("images")
        has_image_column = chosen in row if chosen else not _MEDIA_NAMES.isdisjoint(row)
        lacks_image = chosen != "" and not has_image_column and not {"images", "video"} & {*fields}
        if lacks_image and _seems_picture(name, row[name]):
            raise ValueError(_no_image(row, name))
        if name in OPTIONS:
            self.report_unused(name, f": to set that option, give --column {name}={name}")
        else:
            self.report_unused(name)


def advice(field: str, columns: Iterable[str], column: str = "NAME") -> str:
    """Return the columns that there are, and the flag that names one for `field`."""
    flag = shlex.quote(f"{field}={column[:_MAX_NAME_LENGTH]}")
    return f"{_list(columns)}. If one of them holds it, give --column {flag}"


def _no_image(columns: Iterable[str], column: str = "NAME") -> str:
    problem = f"no image is found: {advice('image', columns, column)}"
    return f"{problem}. For text alone, give --column image="


def _list(columns: Iterable[str]) -> str:
    names = [name[:_MAX_NAME_LENGTH] for name in columns if not name.startswith("__")]
    return f"the columns are {', '.join(names[:_MAX_NAMES_LISTED]) or 'none'}"


def _with_pictures(
    columns: dict[str, list[str]], row: Mapping[str, Any], free: Mapping[str, Any]
) -> dict[str, list[str]]:
    """Add the columns that hold a picture under another name, or else those that name a file.

    A picture that the row holds comes before an `image` that only names one, as in MathVista.
    """
    held = [name for name, cell in free.items() if _is_held(cell)]
    has_own = any(name in held or is_missing(row[name]) for name in {"images", "image"} & {*row})
    if held and not has_own:
        return columns | {"images": held}
    files = [name for name in _FILE_NAMES if name in free]
    return columns | {"file": files} if files and "images" not in columns else columns


def _value(field: str, columns: list[str], row: Mapping[str, Any]) -> Any:
    """Return a field's value. Only pictures that are numbered may take several columns."""
    if len(columns) == 1:
        return row[columns[0]]
    if all(re.fullmatch(r"image_?\d+", name) for name in columns):
        in_order = sorted(columns, key=lambda name: (len(name), name))
        return [picture for name in in_order for picture in as_list(row[name])]
    ours = "image" if field in ("images", "file") else field
    raise ValueError(
        f"several columns give the {ours} ({', '.join(columns)}): choose one, as in "
        f"--column {ours}={columns[0]}"
    )


def _choice_columns(names: Collection[str]) -> list[str]:
    """Return the columns A, B and so on, as far as their letters follow one another."""
    for prefix in _CHOICE_PREFIXES:
        if f"{prefix}a" in names and f"{prefix}b" in names:
            series = [prefix + letter for letter in LETTERS.lower()]
            columns = list(itertools.takewhile(names.__contains__, series))
            lacking, following, *_ = [*series[len(columns) :], "", ""]
            if following in names:
                raise ValueError(f"there is a choice {following!r}, but no column {lacking!r}")
            return columns
    return []


@functools.lru_cache(maxsize=1024)
def _misspelt(name: str, with_options: bool) -> str | None:
    """Return the name of ours that an unknown one is likely meant for."""
    if with_options and name in OTHER_NAMES:
        return OTHER_NAMES[name]
    # A name such as image_id or answer_type extends ours, and does not misspell it.
    if name in _FIELD_OF or name.startswith(("question", "image", "video", "answer", "prompt")):
        return None
    fields = ("prompt", "images", "video", "answer", *(OPTIONS if with_options else ()))
    return near_miss(name, [known for field in fields for known in _NAMES[field]])


def _is_held(cell: object) -> bool:
    """Return whether a cell is a picture or a video that a data set holds itself."""
    if isinstance(cell, list) and cell:
        cell = cell[0]
    if not isinstance(cell, dict) or not isinstance(cell.get("bytes"), bytes):
        return False
    return not cell.get("path") or has_media_suffix(cell["path"])


def _seems_picture(name: str, cell: object) -> bool:
    is_named_so = re.search(r"(^|_)(image|img|pic|picture|photo)s?(_|\d|$)", name) is not None
    texts = [each for each in as_list(cell) if isinstance(each, str)]
    return is_named_so or _is_held(cell) or any(map(has_media_suffix, texts))
