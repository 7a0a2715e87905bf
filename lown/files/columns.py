"""Which of a file's columns gives which of our fields, and what to say when none does."""

import re
import shlex
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from lown.errors import check_choice, near_miss
from lown.files.choices import LETTERS
from lown.files.folders import has_media_suffix
from lown.files.tables import field_name
from lown.request import OPTIONS, OTHER_NAMES

# A column by one of these names holds an image or a video, whichever its suffix says.
_FILE_NAMES = (
    *("file_name", "filename", "file_names", "file_path", "filepath", "image_file", "image_name"),
    *("image_paths", "img", "img_path", "video_path", "file", "path"),
)
# The names under which each of our fields is found. Where a row has several, the first counts.
_NAMES = {
    "prompt": ("prompt", "question", "messages", "conversations"),
    "images": ("images", "image", "image_path"),
    "video": ("video",),
    "file": _FILE_NAMES,
    "answer": ("answer", "answers"),
    "choices": ("choices", "options"),
    **{name: (name,) for name in ("hint", "id", "metadata", *OPTIONS)},
}
_FIELD_OF = {name: field for field, names in _NAMES.items() for name in names}
_RENAMABLE = [name for name in _FIELD_OF if name not in _FILE_NAMES]
_PROMPT_NAMES = _NAMES["prompt"]
_MEDIA_NAMES = (*_NAMES["images"], "video", *_FILE_NAMES)
_LETTER_NAMES = LETTERS.lower()
_TELLING_NAMES = {"prompt": "query|instruction|problem", "image": "image|img|pic|photo"}
_MAX_NAME_LENGTH = 50  # in a message
_MAX_NAMES_LISTED = 40


@dataclass(frozen=True)
class Layout:
    """What the columns of a row mean. Rows that fill the same columns share one."""

    fields: tuple[tuple[str, str], ...]  # our field, and its column
    letters: tuple[str, ...]  # the columns of the choices, if each has its own


class Columns:
    """Finds our fields among the columns of one file.

    Args:
        renames: the user's own choice of a column for a field. An empty name leaves it out.
        is_data_set: the file was not written for lown, so it may have any other column.
    """

    def __init__(self, renames: Mapping[str, str], is_data_set: bool) -> None:
        self._renames = {
            _FIELD_OF[check_choice("field for --column", ours, _RENAMABLE)]: field_name(theirs)
            for ours, theirs in renames.items()
        }
        self._is_data_set = is_data_set
        self._seen: dict[str, Any] = {}  # each column, with a value that it has held
        self._reported: set[str] = set()
        self._layouts: dict[tuple[str, ...], Layout] = {}  # by the columns that a row fills

    @property
    def key_names(self) -> set[str]:
        """The names of which a table's header must have one."""
        return {*_PROMPT_NAMES, *_MEDIA_NAMES, *filter(None, self._renames.values())}

    @property
    def known_names(self) -> set[str]:
        return {*self.key_names, *_FIELD_OF}

    def pick(self, row: dict[str, Any]) -> dict[str, Any]:
        """Return a row's values under the names of our fields."""
        filled = tuple([name for name, value in row.items() if value is not None])
        if not self._seen.keys() >= row.keys():
            self._seen = row | self._seen
        layout = self._layouts.get(filled)
        if layout is None:
            self._seen |= {name: row[name] for name in filled}
            layout = self._layouts[filled] = self._make_layout(filled)
        fields = {field: row[column] for field, column in layout.fields}
        if layout.letters:
            fields["choices"] = {letter: row[letter] for letter in layout.letters}
        return fields

    def report_unused(self, name: str, reason: str = "") -> None:
        """Warn, once for the file, that a column is not used."""
        if name not in self._reported:
            self._reported.add(name)
            shown = name[:_MAX_NAME_LENGTH]
            warnings.warn(f"the data's field {shown!r} is not used{reason}", stacklevel=2)

    def check_renames(self) -> None:
        """Refuse a column that the user named, if no row so far has had it."""
        for field, column in self._renames.items():
            if column and column not in self._seen:
                raise ValueError(f"there is no column {column!r} for {field}: {self._listing()}")

    @property
    def lacks_pictures(self) -> bool:
        """Whether no row so far has had a column of pictures, and the user chose none."""
        is_chosen = "images" in self._renames or "video" in self._renames
        has_pictures = any(
            name in _MEDIA_NAMES or _is_stored(self._seen[name]) for name in self._seen
        )
        return not is_chosen and not has_pictures

    def likeliest(self, field: str) -> str | None:
        """Return the unused column that looks most like the "prompt" or the "image", if any."""
        fits = _is_sentence if field == "prompt" else _is_picture
        unknown = [name for name in self._seen if name not in _FIELD_OF and name[:1] != "_"]
        by_value = [name for name in unknown if fits(self._seen[name])]
        by_name = [name for name in unknown if re.search(_TELLING_NAMES[field], name)]
        both = [name for name in by_value if name in by_name]
        return next(iter(both + by_value + by_name), None)

    def advice(self, field: str) -> str:
        """Return the columns that there are, and the flag that names the likeliest for `field`."""
        guess = self.likeliest(field) or "NAME"
        flag = shlex.quote(f"{field}={_shown(guess)}")
        return f"{self._listing()}. If one of them holds it, give --column {flag}"

    def _listing(self) -> str:
        names = [_shown(name) for name in self._seen if not name.startswith("__")]
        return f"the columns are {', '.join(names[:_MAX_NAMES_LISTED]) or 'none'}"

    def _make_layout(self, filled: tuple[str, ...]) -> Layout:
        columns = {field: name for field, name in self._renames.items() if name in filled}
        free = [name for name in filled if name not in self._renames.values()]
        for field, names in _NAMES.items():
            found = [name for name in names if name in free]
            if found and field not in self._renames:
                self._refuse_second_name(field, found)
                columns[field] = found[0]
        if stored := self._stored_pictures(free, columns):
            columns.pop("images", None)
            columns |= {f"stored {index}": name for index, name in enumerate(stored)}
        if stored or "images" in columns or "video" in columns or "images" in self._renames:
            columns.pop("file", None)  # beside a picture, a file's name is only a label

        letters: list[str] = []
        has_choices = "choices" in columns or "choices" in self._renames
        if not has_choices and "a" in self._seen and "b" in self._seen:
            letters = [name for name in _LETTER_NAMES if name in self._seen and name in free]
        for name in free:
            is_used = name in columns.values() or name in letters or name == "index"
            if not is_used and not name.startswith("_"):
                self._refuse_typo(name, columns)
                self.report_unused(name)
        return Layout(tuple(columns.items()), tuple(letters))

    def _stored_pictures(self, names: Collection[str], columns: Mapping[str, str]) -> list[str]:
        """Return the columns that hold pictures under other names: one, or a numbered series.

        They come before an `image` column that only names a file, as MathVista's does.
        """
        has_own = "images" in columns and _is_stored(self._seen[columns["images"]])
        if has_own or "video" in columns or "images" in self._renames:
            return []
        stored = [name for name in names if _is_stored(self._seen[name])]
        if len(stored) > 1 and not all(re.fullmatch(r"image_?\d+", name) for name in stored):
            raise ValueError(
                f"several columns hold pictures ({', '.join(stored)}): choose one, as in "
                f"--column image={stored[0]}"
            )
        return stored

    def _refuse_second_name(self, field: str, found: list[str]) -> None:
        is_label = field == "file" or found[1:] == ["image_path"]
        if len(found) > 1 and not self._is_data_set and not is_label:
            raise ValueError(f"{found[1]!r} gives {field} a second time")

    def _refuse_typo(self, name: str, given: Collection[str]) -> None:
        """Refuse a misspelling of a field that the row lacks. A data set's options are its own."""
        fields = ("prompt", "images", "video", "answer", *(() if self._is_data_set else OPTIONS))
        lacking = [known for field in fields if field not in given for known in _NAMES[field]]
        name = name[:_MAX_NAME_LENGTH]
        meant = near_miss(name, [known for known in lacking if known != name])
        # A name such as image_id or answer_type extends ours, and does not misspell it.
        extends_ours = name.startswith(("question", "image", "video", "answer", "prompt"))
        advice = f"did you mean {meant!r}?" if meant and not extends_ours else None
        if name in OTHER_NAMES and not self._is_data_set:
            advice = f"here it is called {OTHER_NAMES[name]!r}"
        if advice:
            raise ValueError(
                f"unknown field {name!r} (start its name with _ to have it skipped): {advice}"
            )


def _shown(name: str) -> str:
    """Return the start of a column's name, with any bytes that could not be decoded escaped."""
    return name[:_MAX_NAME_LENGTH].encode(errors="backslashreplace").decode()


def _is_stored(value: object) -> bool:
    """Return whether a value is a picture or a video that a data set holds itself."""
    if isinstance(value, list) and value:
        value = value[0]
    if not isinstance(value, dict) or not isinstance(value.get("bytes"), bytes):
        return False
    return not value.get("path") or has_media_suffix(value["path"])


def _is_picture(value: object) -> bool:
    if isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, str):
        return has_media_suffix(value) or value.startswith(("data:", "/9j/", "iVBOR"))
    return isinstance(value, bytes) or _is_stored(value)


def _is_sentence(value: object) -> bool:
    return isinstance(value, str) and (value.endswith("?") or len(value[:200].split()) > 2)
