"""JSON Lines, a JSON array, CSV or a plain list of files, as rows of named fields."""

import csv
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lown.files.folders import has_media_suffix
from lown.files.outputs import naming_failures
from lown.files.text import MAX_LINE, check_decoded, read_lines

MAX_JSON_DOCUMENT = 2**28  # characters; JSON Lines and CSV are read a line at a time
_LINES_BEFORE_HEADER = 50
_GAP = re.compile(r"\s*")


@dataclass(frozen=True)
class Row:
    """One object of a JSON file, or one row of a table."""

    line: int
    fields: dict[str, Any] | ValueError  # one bad row does not spoil the rest
    is_text: bool = False  # every value is a CSV cell


def field_name(header: str) -> str:
    return re.sub(r"[\s-]+", "_", header.strip().lower())


def read_rows(
    path: Path, prompt_columns: Sequence[str], file_columns: Sequence[str]
) -> Iterator[Row]:
    """The content tells the format.

    A CSV's header is the first row with a prompt column, or else the first with a file column.
    """
    lines = filter(None, map(str.strip, read_lines(path)))
    first, second = next(lines, ""), next(lines, "")
    if re.match(r"\[\s*(\{|\]?$)", first) or (first == "{" and not second.startswith("{")):
        return _json_document(path)
    if first.startswith("{") or second.startswith('{"'):
        return _json_lines(path)
    if header := _find_header(path, prompt_columns) or _find_header(path, file_columns):
        return _csv(path, *header)
    if has_media_suffix(first.strip('"')) or has_media_suffix(second.strip('"')):
        return _plain_list(path)
    raise ValueError(
        f"{path}: neither JSON Lines, a JSON array, a list of pictures, nor CSV with a "
        f"{prompt_columns[0]!r} column or an {file_columns[0]!r} column"
    )


def _plain_list(path: Path) -> Iterator[Row]:
    """One file's name on each line. Windows copies them with quotes."""
    for number, line in enumerate(read_lines(path), 1):
        if name := line.strip().strip('"'):
            yield Row(number, _csv_fields(["file_name"], [name], "\n"))


def _no_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"{name!r} is given twice")
        fields[name] = value
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_no_repeats)


def _json_row(line: int, text: str) -> Row:
    try:
        check_decoded(text)
        value = _DECODER.decode(text)
        if not isinstance(value, dict):
            raise ValueError(f"expected a JSON object, not {type(value).__name__}")
        return Row(line, _no_repeats((field_name(name), each) for name, each in value.items()))
    except json.JSONDecodeError as error:
        return Row(line, ValueError(f"not valid JSON ({error.msg}, column {error.colno})"))
    except (ValueError, RecursionError) as error:
        return Row(line, ValueError(str(error)))


def _json_lines(path: Path) -> Iterator[Row]:
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            yield _json_row(number, line.strip())


def _json_document(path: Path) -> Iterator[Row]:
    """One array of objects, or objects spread over several lines each."""
    if path.stat().st_size > MAX_JSON_DOCUMENT:
        raise ValueError(
            f"{path}: a JSON array may have {MAX_JSON_DOCUMENT:,} bytes; use JSON Lines"
        )
    text = "".join(read_lines(path))

    def skip(start: int) -> int:
        return _GAP.match(text, start).end()  # type: ignore[union-attr]

    at, line, counted = skip(0), 1, 0
    is_open = text[at] == "["
    at = skip(at + is_open)
    while at < len(text) or is_open:
        line, counted = line + text.count("\n", counted, at), at
        if is_open and text.startswith("]", at):
            at, is_open = skip(at + 1), False
            continue
        try:
            _, end = json.JSONDecoder().raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            where, cause = getattr(error, "lineno", line), getattr(error, "msg", error)
            raise ValueError(
                f"{path}, line {where}: not valid JSON, or cut short ({cause})"
            ) from None
        yield _json_row(line, text[at:end])
        at = skip(end)
        at = skip(at + text.startswith(",", at))


def _find_header(path: Path, header_has: Collection[str]) -> tuple[int, str, list[str]] | None:
    """Its line, its delimiter and its columns' names."""
    for number, line in enumerate(itertools.islice(read_lines(path), _LINES_BEFORE_HEADER), 1):
        for delimiter in sorted(",;\t|", key=line.count, reverse=True):
            cells = next(
                csv.reader(
                    [line[:100_000].replace("\0", "?")], delimiter=delimiter, skipinitialspace=True
                ),
                [],
            )
            names = [field_name(cell) for cell in cells]
            if any(name in header_has for name in names):
                return number, delimiter, names
    return None


def _csv(path: Path, header_line: int, delimiter: str, names: list[str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"{path}, line {header_line}: two columns are named {repeated[0]!r}")
    body = itertools.islice(read_lines(path), header_line, None)
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        line = header_line + reader.line_num + 1
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise ValueError(
                f"{path}, line {line}: not valid CSV; look for a stray quote ({error})"
            ) from None
        if any(cells) and [field_name(cell) for cell in cells] != names:  # joined files repeat it
            yield Row(line, _csv_fields(names, cells, delimiter), is_text=True)


def _csv_fields(names: list[str], cells: list[str], delimiter: str) -> dict[str, Any] | ValueError:
    try:
        check_decoded("".join(cells))
    except ValueError as error:
        return error
    if any(cells[len(names) :]) or any(names[len(cells) :]):
        return ValueError(
            f"{len(cells)} cells under {len(names)} headers; a cell that holds {delimiter!r} needs "
            "quotes"
        )
    # A first column with no header is the row index that pandas and R write.
    return {
        name or f"column_{i + 1}": cell
        for i, (name, cell) in enumerate(zip(names, cells, strict=False))
        if cell and (name or i)
    }


def write_csv(path: Path, header: list[str], rows: Iterable[Iterable[object]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def safe(cell: object) -> object:
        risky = isinstance(cell, str) and (
            cell.lstrip().startswith(tuple("=+-@")) or cell[:1] in ("\t", "\r")
        )
        return f"'{cell}" if risky else cell

    with (
        naming_failures(path),
        path.open("w", newline="", encoding="utf-8-sig", errors="replace") as file,
    ):
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(
            [*map(safe, row)] for row in itertools.chain([header], rows)
        )
