"""A request file, a data set or a folder of pictures, as requests with their ids and answers.

A cell is read as it is written, and nothing about a row is inferred from other rows. What could
mean two things is refused, with the flag that settles it.
"""

import itertools
import os
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from lown.engine.media import as_list, lift_media
from lown.errors import check_choice, check_integer, notify
from lown.files import data_sets
from lown.files.choices import ANSWER_FORMS
from lown.files.columns import Columns, advice
from lown.files.entry import Entry, fingerprint
from lown.files.fields import (
    QUESTION_MARK,
    is_template,
    read_answers,
    read_media,
    read_options,
    read_question,
    without_padding,
)
from lown.files.folders import Listing, count_by_suffix, folder_entries, is_file_group, list_media
from lown.files.table_file import TableFile
from lown.files.tables import TableRow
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
    answer_as: str | None = None  # how an answer names its choice

    def __post_init__(self) -> None:
        if self.limit is not None:
            check_integer("limit", self.limit, 1)
        if self.answer_as is not None:
            check_choice("answer_as", self.answer_as, ANSWER_FORMS)

    @property
    def needs_rows(self) -> bool:
        """Whether it has a meaning only for a table, and not for a folder of pictures."""
        return bool(self.split or self.subset or self.columns or self.answer_as)


def read_entries(
    name: str | os.PathLike,
    defaults: Mapping[str, Any],
    is_scored: bool = False,
    selection: Selection | None = None,
) -> Iterator[Entry]:
    """Return an input's entries, which are read as they are asked for.

    Args:
        defaults: fields of `Request`, the prompt among them, for the rows that lack their own.
        is_scored: the rows' answers are read, and they may have any other column.
    """
    selection = selection or Selection()
    source = _locate(os.fspath(name), defaults.get("prompt"), selection)
    if isinstance(source, Listing):
        _report_other_files(source)
        return itertools.islice(folder_entries(source, defaults), selection.limit)
    return _RowReader(defaults, selection, is_scored).entries(os.fspath(name), source)


def _locate(name: str, prompt: Any, selection: Selection) -> Listing | list[TableFile]:
    """Return what a name stands for: pictures, or files of rows."""
    path, split, subset = expanded(name), selection.split, selection.subset
    if data_sets.is_hub_id(name):
        return [TableFile(file, None) for file in data_sets.hub_files(name, split, subset)]
    if (split or subset) and not path.is_dir():
        raise ValueError(f"{name}: only a folder or a hub id has splits and subsets")
    if not is_file_group(name):
        return [TableFile(str(existing_file(name)), path.parent)]

    listing = list_media(name)
    needs_rows = selection.needs_rows or is_template(prompt)
    if listing.names and prompt is not None and not needs_rows:
        return listing
    tables = data_sets.tables_among(listing.other_files)
    if not tables and not listing.names:
        found = count_by_suffix(listing.other_files) or "none"
        raise ValueError(f"{name}: there is no picture or video among its files ({found})")
    if not tables and prompt is None:
        raise ValueError(f"{name}: pictures need a prompt, {_HOW_TO_GIVE_A_PROMPT}")
    if path.is_dir():
        files = data_sets.folder_files(listing, split, subset)
    elif tables:
        files = data_sets.files_with_rows(tables)
    else:
        raise ValueError(f"{name}: pictures have no columns")
    return [TableFile(file, listing.folder) for file in files]


def _report_other_files(listing: Listing) -> None:
    if listing.other_files:
        notice = f"Files of other kinds are skipped: {count_by_suffix(listing.other_files)}."
        if data_sets.tables_among(listing.other_files):
            notice += " To read the rows of a table, name that file."
        notify(notice)


class _RowReader:
    """Turns one input's rows into entries."""

    def __init__(self, defaults: Mapping[str, Any], selection: Selection, is_scored: bool) -> None:
        self._defaults = defaults
        self._selection = selection
        self._is_scored = is_scored
        self._columns = Columns(selection.columns, is_scored)
        self._origins: dict[str, str] = {}  # by id, so that none is used twice
        self._images_by_index: dict[str, Any] = {}
        self._is_prompt_unused = "prompt" in defaults and not is_template(defaults["prompt"])
        self._has_media = False
        self._has_errors = False

    def entries(self, name: str, tables: list[TableFile]) -> Iterator[Entry]:
        """Yield an entry for each row, and then refuse what is amiss with the input as a whole."""
        columns = self._columns
        rows = (
            (table, row)
            for table in tables
            for row in table.rows(columns.key_names, columns.known_names)
        )
        for number, (table, row) in enumerate(itertools.islice(rows, self._selection.limit)):
            yield self._entry(number, table, row)

        if not self._origins:
            raise ValueError(f"{name}: the file has no requests")
        try:
            columns.check_seen(needs_pictures=tables[0].is_data_set and not self._has_media)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        may_have_more_rows = self._selection.limit is not None  # which may need the prompt
        if self._is_prompt_unused and not self._has_errors and not may_have_more_rows:
            raise ValueError(
                f"the prompt would not be used, since the rows of {name} have their own. To add to "
                f'those, write it as "{QUESTION_MARK} Answer briefly." To replace them, give '
                "--column prompt="
            )

    def _entry(self, number: int, table: TableFile, row: TableRow) -> Entry:
        """Return a row's entry. If the row is bad, its error stands in place of the request."""
        entry = Entry(number, row.line, f"{table.name}, {row.unit} {row.line}", ValueError())
        try:
            self._fill(entry, table, row)
        except ValueError as error:
            entry.request = error
            self._has_errors = True
        self._origins.setdefault(str(entry.id), str(entry.origin))
        return entry

    def _fill(self, entry: Entry, table: TableFile, row: TableRow) -> None:
        # 1. Find our fields among the columns.
        if isinstance(row.cells, ValueError):
            raise row.cells
        fields = self._columns.pick(row.cells, table.is_data_set)
        if row.is_text:
            fields = without_padding(fields)
        entry.id = _checked_id(fields.get("id", entry.id))
        if "metadata" in fields:
            entry.labels = {"metadata": fields["metadata"]}

        # 2. Read what the row asks, and what is right.
        media = self._with_shared_image(read_media(fields), row.cells.get("index"))
        asked = read_options(fields, row.is_text) | media
        self._check_prompt(fields, media, row.cells)
        prompt, entry.choices, last_turn = read_question(
            fields, media, self._defaults.get("prompt")
        )
        if prompt is not None:
            asked["prompt"] = prompt
        if "hint" in fields and not entry.choices:
            self._columns.report_unused("hint", " in a row that has no choices")
        if self._is_scored:
            answer_as = self._selection.answer_as
            entry.answers = read_answers(fields, last_turn, entry.choices, answer_as)

        # 3. Give it the names by which a record knows it.
        given = _with_lifted_media({"prompt": self._defaults.get("prompt")} | asked)
        entry.fingerprint = fingerprint(table.named_from_top(asked))
        names = _file_names(table.named_from_top(given))
        entry.labels = {**names, **entry.labels}
        if "id" not in fields and "prompt" not in fields:
            entry.id = self._id_from_file(names) or entry.id
        if str(entry.id) in self._origins:
            raise ValueError(
                f"the id {reprlib.repr(entry.id)} is already that of {self._origins[str(entry.id)]}"
                "; to number the rows instead, give --column id="
            )

        # 4. Make the request, with the defaults that suit it.
        self._has_media |= bool(names)
        defaults = applicable_defaults(self._defaults, given.get("video"))
        entry.request = Request(**defaults | table.located(given))

    def _check_prompt(
        self, fields: Mapping[str, Any], media: Mapping[str, Any], cells: Mapping[str, Any]
    ) -> None:
        """Refuse a row with no question of its own, unless the prompt for all rows can serve."""
        if "prompt" in fields:
            return
        self._is_prompt_unused = False
        if "prompt" not in self._defaults or is_template(self._defaults["prompt"]):
            raise NoPromptError(
                f"there is no prompt: {advice('prompt', cells)}. Or give one for all rows, "
                f"{_HOW_TO_GIVE_A_PROMPT}"
            )
        if not any(media.values()) and "choices" not in fields:
            raise ValueError(f"there is no prompt, image or video: {advice('image', cells)}")

    def _with_shared_image(self, media: dict[str, Any], index: object) -> dict[str, Any]:
        """To save room, VLMEvalKit's tables give a picture once, and then the index of its row."""
        if index is None or "images" not in media:
            return media
        earlier = _index_text(media["images"])
        if not earlier.isdecimal():
            self._images_by_index[_index_text(index)] = media["images"]
            return media
        if earlier not in self._images_by_index:
            raise ValueError(f"the image is that of index {earlier}, which no earlier row has")
        return media | {"images": self._images_by_index[earlier]}

    def _id_from_file(self, names: Mapping[str, Any]) -> str | None:
        """Return the name of a row's one file, unless an earlier row has that as its id."""
        listed = as_list(names.get("images")) + as_list(names.get("video"))
        return listed[0] if len(listed) == 1 and listed[0] not in self._origins else None


def _checked_id(value: object) -> str | int:
    if isinstance(value, bool) or not isinstance(value, (str, int)):
        raise ValueError("id must be text or a whole number")
    return value


def _index_text(value: object) -> str:
    """Return a row's index as text. Spreadsheets write 4 as 4.0."""
    return str(value).removesuffix(".0") if isinstance(value, (str, int, float)) else ""


def _with_lifted_media(options: dict[str, Any]) -> dict[str, Any]:
    """Return a row's options with the media moved out of its messages."""
    if not is_messages(options["prompt"]):
        return options
    lifted = lift_media(Request(**options))
    return {**options, "prompt": lifted.prompt, "images": lifted.images, "video": lifted.video}


def _file_names(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the names of a row's files. A picture that the row holds itself has None."""
    names: dict[str, Any] = {}
    if images := as_list(options.get("images")):
        names["images"] = [path_of(image) for image in images]
    video = options.get("video")
    if isinstance(video, list):
        names["video"] = [path_of(frame) for frame in video]
    elif video is not None:
        names["video"] = path_of(video)
    return names
