"""The CSV of a run's answers. With a schema, it has a pair of columns for each top-level field."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lown.engine.media import as_list
from lown.files.entry import Entry
from lown.files.migrations import OLDER_CSV_HEADERS
from lown.files.outputs import csv_header, write_csv
from lown.files.records import Record, as_stored
from lown.formats.options import field_names
from lown.request import Request

_COSTS = ("full_forwards", "text_forwards", "relative_flops", "executed_flops", "seconds")
# The fields' columns lie between these two.
_FIRST_COLUMNS = ["id", "text", "error", "finish_reason", "lowest_probability"]
_LAST_COLUMNS = [*_COSTS, "images", "video", "metadata"]
_PROBABILITY_SUFFIX = "_probability"
_TAKEN_PREFIX = "answer."  # for a field whose name another column has


@dataclass(frozen=True, slots=True)
class Answer:
    """What the CSV and the sidecars need of a finished record."""

    text: str | None = None
    finish_reason: str | None = None
    lowest_probability: float | None = None
    field_probabilities: dict[str, float] | None = None
    costs: Sequence[float | None] = (None,) * len(_COSTS)

    @classmethod
    def from_record(cls, record: Record) -> "Answer":
        return cls(
            text=record["text"],
            finish_reason=record["finish_reason"],
            lowest_probability=record.get("lowest_probability"),
            field_probabilities=record.get("field_probabilities"),
            costs=[record["cost"][name] for name in _COSTS],
        )


def is_table_of_answers(opening: str) -> bool:
    """Return whether a file starts with lown's header, for any schema, and has no other column."""
    header = csv_header(opening)
    first, last = header[: len(_FIRST_COLUMNS)], header[-len(_LAST_COLUMNS) :]
    if (first, last) != (_FIRST_COLUMNS, _LAST_COLUMNS):
        return header in OLDER_CSV_HEADERS
    between = header[len(first) : -len(last)]
    are_probabilities = (name.endswith(_PROBABILITY_SUFFIX) for name in between[1::2])
    return len(between) % 2 == 0 and all(are_probabilities)


def schema_fields(entries: Iterable[Entry]) -> list[str]:
    """Return the top-level fields of the requests' schemas, each once."""
    names: dict[str, None] = {}
    for entry in entries:
        if isinstance(entry.request, Request) and entry.request.json_schema is not None:
            names |= dict.fromkeys(field_names(entry.request.json_schema))
    return list(names)


def write_table(
    path: Path, fields: Sequence[str], rows: Iterable[tuple[Entry, Answer, str | None]]
) -> None:
    """Write a row for each request, from its answer and its error."""
    header = [*_FIRST_COLUMNS, *_field_columns(fields), *_LAST_COLUMNS]
    write_csv(path, header, (_cells(fields, *row) for row in rows))


def _field_columns(fields: Sequence[str]) -> Iterator[str]:
    """Yield the names of each field's two columns. No two columns of the table share a name."""
    taken = {*_FIRST_COLUMNS, *_LAST_COLUMNS}
    for name in fields:
        while not taken.isdisjoint((name, name + _PROBABILITY_SUFFIX)):
            name = _TAKEN_PREFIX + name
        columns = (name, name + _PROBABILITY_SUFFIX)
        taken.update(columns)
        yield from columns


def _cells(fields: Sequence[str], entry: Entry, answer: Answer, error: str | None) -> list[object]:
    cells: list[object] = [entry.id, answer.text, error, answer.finish_reason]
    cells.append(answer.lowest_probability)
    probabilities = answer.field_probabilities or {}
    values = json.loads(answer.text) if answer.text and probabilities else {}
    for name in fields:
        cells += [_field_cell(values.get(name)), probabilities.get(name)]
    cells += answer.costs
    cells += [_files_cell(entry.labels.get(name)) for name in ("images", "video")]
    cells.append(_json_cell(as_stored(entry.labels.get("metadata"))))
    return cells


def _field_cell(value: object) -> object:
    """Return a number as one, since a negative one as text would pass for a formula."""
    return value if type(value) in (int, float) else _json_cell(value)


def _files_cell(names: object) -> object:
    """Return files as a request file has them: one name as it is, and several as a JSON list."""
    listed = as_list(names)
    return _json_cell(listed[0] if len(listed) == 1 else names)


def _json_cell(value: object) -> object:
    if value is None or isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)
