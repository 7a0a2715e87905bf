"""A request file, a data set or a folder of pictures, as requests with their ids and answers."""

import itertools
import os
import reprlib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lown.engine.media import as_list, lift_media
from lown.errors import check_integer, notify
from lown.files import data_sets
from lown.files.columns import Columns
from lown.files.data_sets import DataSet
from lown.files.entry import Entry, fingerprint
from lown.files.fields import FieldReader
from lown.files.folders import Listing, count_by_suffix, folder_entries, is_file_group, list_media
from lown.files.tables import Row, read_rows
from lown.paths import existing_file, expanded
from lown.request import Request, applicable_defaults
from lown.text.messages import is_messages
from lown.vision.payloads import path_of

_HOW_TO_GIVE_A_PROMPT = 'as in --prompt "Describe the image."'


class NoPromptError(ValueError):
    """A row has no prompt, and none was given for all rows."""


@dataclass(frozen=True)
class Selection:
    """Which rows of an input are read, and which of its columns are our fields."""

    limit: int | None = None
    split: str | None = None
    subset: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)  # from our name to theirs

    def __post_init__(self) -> None:
        if self.limit is not None:
            check_integer("limit", self.limit, 1)

    @property
    def needs_rows(self) -> bool:
        """Whether it has a meaning only for a table, and not for a folder of pictures."""
        return bool(self.split or self.subset or self.columns)


def read_entries(
    name: str | os.PathLike,
    defaults: Mapping[str, Any],
    is_data_set: bool = False,
    selection: Selection | None = None,
) -> Iterator[Entry]:
    """Return an input's entries, which are read as they are asked for.

    Args:
        defaults: fields of `Request`, the prompt among them, for the rows that lack their own.
        is_data_set: the rows will be scored, and may have any other column.
    """
    selection = selection or Selection()
    source = _locate(name, "prompt" in defaults, selection)
    if isinstance(source, Listing):
        _report_other_files(source)
        return itertools.islice(folder_entries(source, defaults), selection.limit)
    if isinstance(source, DataSet):
        columns = Columns(selection.columns, is_data_set=True)
        rows = data_sets.stream_rows(source, selection.split, selection.subset)
    else:
        if selection.split or selection.subset:
            raise ValueError(f"{name}: only a folder or a hub id has splits and subsets")
        columns = Columns(selection.columns, is_data_set)
        rows = read_rows(source, columns.key_names, columns.known_names)
    reader = _RowReader(source, columns, defaults, needs_answers=is_data_set)
    return reader.entries(itertools.islice(rows, selection.limit))


def _locate(
    name: str | os.PathLike, has_prompt: bool, selection: Selection
) -> Listing | DataSet | Path:
    """Return what a name stands for: pictures, a data set, or a file of text."""
    text, path = os.fspath(name), expanded(name)
    if data_sets.is_hub_id(text):
        return DataSet(text, Path(), loader=text)
    if not is_file_group(name):
        loader = data_sets.format_of(existing_file(name))
        return DataSet(text, path.parent, loader, (path,)) if loader else path

    listing = list_media(name)
    if listing.names and has_prompt and not selection.needs_rows:
        return listing
    if not path.is_dir():
        if shards := data_sets.shards_among(text, listing.folder, listing.other_files):
            return shards
    elif (
        selection.needs_rows
        or data_sets.is_data_set_folder(listing.other_files)
        or (not listing.names and data_sets.holds_tables(listing.other_files))
    ):
        return DataSet(text, path, loader=str(path.resolve()))
    if not listing.names:
        found = count_by_suffix(listing.other_files) or "none"
        raise ValueError(f"{name}: there is no picture or video among its files ({found})")
    if selection.needs_rows:
        raise ValueError(f"{name}: pictures have no splits, subsets or columns")
    raise ValueError(f"{name}: pictures need a prompt, {_HOW_TO_GIVE_A_PROMPT}")


def _report_other_files(listing: Listing) -> None:
    if listing.other_files:
        notice = f"Files of other kinds are skipped: {count_by_suffix(listing.other_files)}."
        if data_sets.is_data_set_folder(listing.other_files):
            notice += " To read the folder as a data set, give --split."
        notify(notice)


class _RowReader:
    """Turns one input's rows into entries. It remembers their ids, so that none is used twice."""

    def __init__(
        self,
        source: DataSet | Path,
        columns: Columns,
        defaults: Mapping[str, Any],
        needs_answers: bool,
    ) -> None:
        self._is_text_file = isinstance(source, Path)
        self._name = str(source) if isinstance(source, Path) else source.name
        self._folder = source.parent if isinstance(source, Path) else source.folder
        self._row_word = "line" if self._is_text_file else "row"
        self._columns = columns
        self._defaults = defaults
        self._image_defaults = applicable_defaults(defaults, video=None)
        self._fields = FieldReader(
            columns, defaults.get("prompt"), needs_answers, has_own_columns=not self._is_text_file
        )
        self._took_default_prompt = False
        self._has_seen_media = False
        self._first_lines: dict[str, int] = {}

    def entries(self, rows: Iterable[Row]) -> Iterator[Entry]:
        """Yield an entry for each row, and then say what is amiss with the input as a whole."""
        entry = None
        for number, row in enumerate(rows):
            entry = self._entry(number, row)
            if number == 0 and not self._is_text_file:
                self._check_columns()  # all of its rows have the same, and there may be millions
            yield entry
        if entry is None:
            raise ValueError(f"{self._name}: the file has no requests")
        if self._is_text_file:
            self._check_columns()
        if "prompt" in self._defaults and not self._took_default_prompt:
            warnings.warn(
                f"the prompt is not used, since the rows of {self._name} have theirs", stacklevel=2
            )

    def _check_columns(self) -> None:
        try:
            self._columns.check_renames()
        except ValueError as error:
            raise ValueError(f"{self._name}: {error}") from None
        if self._has_seen_media or not self._columns.lacks_pictures:
            return
        problem = f"{self._name}: no image is found: {self._columns.advice('image')}"
        if not self._is_text_file:
            raise ValueError(f"{problem}. For text alone, give --column image=")
        if self._columns.likeliest("image"):  # a file of requests may well be text alone
            warnings.warn(problem, stacklevel=2)

    def _entry(self, number: int, row: Row) -> Entry:
        origin = f"{self._name}, {self._row_word} {row.line}"
        if isinstance(row.fields, ValueError):
            return Entry(number, row.line, origin, row.fields)
        fields = row.fields
        labels: dict[str, Any] = {}
        key: str | int | None = None
        try:
            fields = self._columns.pick(fields)
            key = _checked_id(fields)
            content = self._fields.read(fields, row.is_text, row.fields.get("index"))
            self._took_default_prompt |= "prompt" not in fields
            given = self._with_prompt(content.options)
            labels = _file_names(given.get("images"), given.get("video"))
            if key is None and "prompt" not in fields:
                key = self._id_from_file(labels)
            key = number if key is None else key
            self._claim(key, row.line)
            request = self._request(given)
            asked = fingerprint(content.options)
            entry = Entry(key, row.line, origin, request, content.answers, content.choices, asked)
        except ValueError as error:
            if key is None:
                key = fields["id"] if _is_id(fields.get("id")) else number
            self._first_lines.setdefault(str(key), row.line)
            entry = Entry(key, row.line, origin, error)
        if fields.get("metadata") is not None:
            labels["metadata"] = fields["metadata"]
        entry.labels = labels
        return entry

    def _request(self, given: dict[str, Any]) -> Request:
        """Return a row's request, with the defaults that suit it and with its paths located."""
        video = given.get("video")
        defaults = (
            self._image_defaults if video is None else applicable_defaults(self._defaults, video)
        )
        options = defaults | given
        for name in ("images", "video"):
            if given.get(name) is not None:
                options[name] = self._located(given[name])
                self._has_seen_media = True
        return Request(**options)

    def _with_prompt(self, options: dict[str, Any]) -> dict[str, Any]:
        """Return a row's options with a prompt, and with the media moved out of its messages."""
        if "prompt" not in options:
            if "prompt" not in self._defaults:
                raise NoPromptError(
                    f"there is no prompt: {self._columns.advice('prompt')}. Or give one for all "
                    f"rows, {_HOW_TO_GIVE_A_PROMPT}"
                )
            if not options.get("images") and not options.get("video"):
                raise ValueError(
                    f"there is no prompt, image or video: {self._columns.advice('image')}"
                )
            options = {**options, "prompt": self._defaults["prompt"]}
        if not is_messages(options["prompt"]):
            return options
        lifted = lift_media(Request(**options))
        return {**options, "prompt": lifted.prompt, "images": lifted.images, "video": lifted.video}

    def _id_from_file(self, labels: Mapping[str, Any]) -> str | None:
        """Return the name of a row's one file, unless an earlier row has that as its id."""
        names = as_list(labels.get("images")) + as_list(labels.get("video"))
        return names[0] if len(names) == 1 and names[0] not in self._first_lines else None

    def _claim(self, key: str | int, line: int) -> None:
        first_line = self._first_lines.get(str(key))
        if first_line is not None:
            raise ValueError(
                f"the id {reprlib.repr(key)} is already that of {self._row_word} {first_line}; to "
                "number the rows instead, give --column id="
            )
        self._first_lines[str(key)] = line

    def _located(self, media: Any) -> Any:
        """Return images or a video with their relative paths starting at the input's folder."""
        if isinstance(media, list):
            return [each if isinstance(each, list) else self._located(each) for each in media]
        name = path_of(media)
        if not isinstance(name, str) or "://" in name or name.startswith("~/"):
            return media
        # Windows writes backslashes, which elsewhere could also be part of a name.
        if "\\" in name and not os.path.lexists(self._folder / name):
            name = name.replace("\\", "/")
        return self._folder / name


def _is_id(value: object) -> bool:
    return isinstance(value, (str, int)) and not isinstance(value, bool)


def _checked_id(fields: Mapping[str, Any]) -> str | int | None:
    if "id" in fields and not _is_id(fields["id"]):
        raise ValueError("id must be text or a whole number")
    return fields.get("id")


def _file_names(images: Any, video: Any) -> dict[str, Any]:
    """Return the names of a row's files. A picture that the row holds itself has None."""
    names: dict[str, Any] = {}
    if isinstance(images, str):
        names["images"] = [path_of(images)]
    elif listed := as_list(images):
        names["images"] = [path_of(image) for image in listed]
    if isinstance(video, list):
        names["video"] = [path_of(frame) for frame in video]
    elif video is not None:
        names["video"] = path_of(video)
    return names
