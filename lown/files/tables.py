"""The one reader of text tables: JSON Lines, a JSON array, CSV, or a plain list of files."""

import csv
import functools
import io
import itertools
import json
import re
import reprlib
from collections import Counter
from collections.abc import Collection, Iterator
from typing import IO, Any, NamedTuple

from lown.files.folders import has_media_suffix

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_LINES_BEFORE_HEADER = 50
_LONGEST_LINE = 2**24  # characters. A cell may hold a picture


class TableRow(NamedTuple):
    """One object of a JSON file, or one row of a table."""

    line: int  # from 1
    cells: dict[str, Any] | ValueError  # one bad row does not spoil the rest
    unit: str = "row"  # what `line` counts
    is_text: bool = False  # every value is a CSV cell, so a number is text too


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    is_spaced: bool  # a space follows each delimiter, and is no part of the next cell


@functools.lru_cache(maxsize=1024)
def column_name(header: str) -> str:
    """Return a column's name in lower case, with underscores for spaces and dashes."""
    return re.sub(r"[\s-]+", "_", header.strip().lower())


def named_cells(cells: Any) -> dict[str, Any] | ValueError:
    """Return an object's values under their `column_name`, or why they cannot be a row."""
    if not isinstance(cells, dict):
        return ValueError(f"expected a JSON object, not {type(cells).__name__}")
    try:
        return _without_repeats([(column_name(name), cell) for name, cell in cells.items()])
    except ValueError as error:
        return error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    cells = dict(pairs)
    if len(cells) < len(pairs):
        (repeated, _), *_ = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"{reprlib.repr(repeated)} is given twice")
    return cells


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def text_rows(
    file: IO[bytes], name: str, key_columns: Collection[str], columns: Collection[str]
) -> Iterator[TableRow]:
    """Yield a file's rows. The suffix of its name tells JSON from the rest.

    A CSV's header names at least one of `key_columns`. `columns` are all that have a meaning.
    """
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    text = io.TextIOWrapper(file, encoding, newline="")
    is_json = name.lower().endswith(JSON_SUFFIXES)
    lines = _lines(text, may_be_array=is_json)
    try:
        opening = list(itertools.islice(lines, _LINES_BEFORE_HEADER))
        first = next(filter(None, map(str.strip, opening)), "")
        every_line = itertools.chain(opening, lines)
        if is_json:
            is_one_value = first.startswith("[") or first == "{"
            yield from _json_array(every_line) if is_one_value else _json_lines(every_line)
        elif header := _find_header(opening, name, key_columns, columns):
            yield from _csv(itertools.islice(every_line, header.line, None), header)
        elif has_media_suffix(first.strip('"')):
            yield from _plain_list(every_line)
        else:
            raise ValueError(
                "neither a list of pictures, nor CSV with a 'prompt' column or an 'image' column. "
                f"Its first row is {first[:300]!r}. If that is its header, give --column "
                "prompt=NAME and --column image=NAME. If it is JSON, end its name in .jsonl"
            )
    except UnicodeError:
        raise ValueError(
            f"the file is cut, or is not {encoding.upper()} text: save it as UTF-8 (in Excel, "
            "'CSV UTF-8')"
        ) from None
    finally:
        text.close()


def _lines(text: IO[str], may_be_array: bool) -> Iterator[str]:
    """Yield the lines. One that is too long is refused, unless it opens a JSON array."""
    for number, line in enumerate(iter(lambda: text.readline(_LONGEST_LINE + 1), ""), 1):
        if len(line) > _LONGEST_LINE:
            if not (may_be_array and line.lstrip().startswith("[")):
                raise ValueError(
                    f"line {number} is longer than {_LONGEST_LINE:,} characters; give one request "
                    "a line, and images as paths"
                )
            line += text.read()
        yield line.lstrip("\ufeff")  # joined files have a mark at each seam


def _json_lines(lines: Iterator[str]) -> Iterator[TableRow]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            cells = named_cells(_DECODER.decode(line))
        except json.JSONDecodeError as error:
            cells = ValueError(f"not valid JSON ({error.msg}, column {error.pos + 1})")
        except (ValueError, RecursionError) as error:
            cells = ValueError(str(error))
        yield TableRow(number, cells, "line")


def _json_array(lines: Iterator[str]) -> Iterator[TableRow]:
    try:
        value = _DECODER.decode("".join(lines))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"neither a JSON array, nor one object on each line ({error})") from None
    for number, cells in enumerate(value if isinstance(value, list) else [value], 1):
        yield TableRow(number, named_cells(cells))


def _plain_list(lines: Iterator[str]) -> Iterator[TableRow]:
    """Yield a row for the file that each line names. Windows copies names with quotes."""
    for number, line in enumerate(lines, 1):
        if name := line.strip().strip('"'):
            yield TableRow(number, {"file_name": name}, "line")


def _find_header(
    lines: list[str], name: str, key_columns: Collection[str], columns: Collection[str]
) -> _Header | None:
    """Return the first line that names a key column.

    A title such as "Images" does too. So a line that names only one column gives way to a later
    one that names more, unless a row with a picture has come between them.
    """
    delimiters = "\t,;|" if name.lower().endswith(".tsv") else ",;\t|"
    best, best_count = None, 0
    for number, whole_line in enumerate(lines, 1):
        line = whole_line[:100_000]
        for delimiter in sorted(delimiters, key=line.count, reverse=True):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [column_name(cell[:1000]) for cell in cells]
            if best and (best_count > 1 or any(map(has_media_suffix, names))):
                return best
            count = sum(name in columns for name in names)
            if count > best_count and any(name in key_columns for name in names):
                best = _Header(number, names, delimiter, is_spaced=f"{delimiter} " in line)
                best_count = count
    return best


def _csv(lines: Iterator[str], header: _Header) -> Iterator[TableRow]:
    names = header.names
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"two columns of line {header.line} are named {repeated[0]!r}")
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_LINE))
    reader = csv.reader(
        lines, delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True
    )
    line = header.line + 1
    try:
        for cells in reader:
            # Files that were joined have the header again.
            is_header = len(cells) == len(names) and all(
                column_name(cell[:1000]) == name for cell, name in zip(cells, names, strict=True)
            )
            if any(map(str.strip, cells)) and not is_header:
                yield TableRow(line, _csv_cells(cells, header), "line", is_text=True)
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"line {line} is not valid CSV; look for a stray quote ({error})"
        ) from None


def _csv_cells(cells: list[str], header: _Header) -> dict[str, Any] | ValueError:
    """Return the cells by name, with None for an empty one."""
    names = header.names
    if any(map(str.strip, cells[len(names) :])) or any(names[len(cells) :]):
        return ValueError(
            f"{len(cells)} cells under {len(names)} headers; a cell that holds "
            f"{header.delimiter!r} needs quotes"
        )
    # A first column with no header is the row index that pandas and R write.
    return {
        name or f"column_{index + 1}": cell or None
        for index, (name, cell) in enumerate(zip(names, cells, strict=False))
        if name or (cell and index)
    }
