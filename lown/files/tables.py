"""JSON Lines, a JSON array, CSV or a plain list of files, as rows of named fields."""

import csv
import functools
import itertools
import json
import re
import reprlib
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lown.files.folders import has_media_suffix
from lown.files.text import MAX_LINE, check_decoded, read_lines, read_pieces

_LINES_BEFORE_HEADER = 50
_PIECE_LENGTH = 2**16  # characters
_GAP = re.compile(r"\s*")


class Row(NamedTuple):
    """One object of a JSON file, or one row of a table."""

    line: int
    fields: dict[str, Any] | ValueError  # one bad row does not spoil the rest
    is_text: bool = False  # every value is a CSV cell


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


@functools.lru_cache(maxsize=1024)
def field_name(header: str) -> str:
    """Return a column's name in lower case, with underscores for spaces and dashes."""
    return re.sub(r"[\s-]+", "_", header.strip().lower())


def read_rows(path: Path, key_columns: Collection[str], columns: Collection[str]) -> Iterator[Row]:
    """Return a file's rows, which are read as they are asked for. The content tells the format.

    A CSV's header names at least one of `key_columns`. `columns` are all that have a meaning.
    """
    lines = filter(None, map(str.strip, read_pieces(path, _PIECE_LENGTH)))
    first, second = next(lines, ""), next(lines, "")
    if re.match(r"\[\s*(\{|\]?$)", first) or (first == "{" and not second.startswith("{")):
        return _json_document(path)
    if first.startswith("{") or second.startswith('{"'):
        return _json_lines(path)
    if header := _find_header(path, key_columns, columns):
        return _csv(path, header)
    _, first_cells = next(_splits(first))
    _, second_cells = next(_splits(second))
    is_table = 1 < len(first_cells) == len(second_cells)
    if has_media_suffix(first.strip('"')) or (has_media_suffix(second.strip('"')) and not is_table):
        return _plain_list(path)
    shown = ", ".join(map(reprlib.repr, first_cells[:30]))
    raise ValueError(
        f"{path}: neither JSON Lines, a JSON array, a list of pictures, nor CSV with a 'prompt' "
        f"column or an 'image' column. Its first row is {shown}. If that is its header, give "
        "--column prompt=NAME and --column image=NAME"
    )


def _plain_list(path: Path) -> Iterator[Row]:
    """Yield a row for the file that each line names. Windows copies names with quotes."""
    for number, line in enumerate(read_lines(path), 1):
        if name := line.strip().strip('"'):
            yield Row(number, _csv_fields(["file_name"], [name], "\n"))


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        (repeated, _), *_ = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"{reprlib.repr(repeated)} is given twice")
    return fields


def named_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a row's fields under their `field_name`. Two that come to one name raise."""
    if _are_field_names(tuple(fields)):
        return fields
    return _no_repeats([(field_name(name), value) for name, value in fields.items()])


@functools.lru_cache(maxsize=1024)
def _are_field_names(names: tuple[str, ...]) -> bool:
    return all(field_name(name) == name for name in names)


_DECODER = json.JSONDecoder(object_pairs_hook=_no_repeats)


def _json_row(line: int, text: str) -> Row:
    try:
        check_decoded(text)
        value = _DECODER.decode(text)
        if not isinstance(value, dict):
            raise ValueError(f"expected a JSON object, not {type(value).__name__}")
        return Row(line, named_fields(value))
    except json.JSONDecodeError as error:
        return Row(line, ValueError(f"not valid JSON ({error.msg}, column {error.colno})"))
    except (ValueError, RecursionError) as error:
        return Row(line, ValueError(str(error)))


def _json_lines(path: Path) -> Iterator[Row]:
    for number, line in enumerate(read_lines(path), 1):
        if text := line.strip():
            yield _json_row(number, text)


def _json_document(path: Path) -> Iterator[Row]:
    """Yield the objects of one array, or objects that are spread over several lines each."""
    document = _JsonDocument(path)
    is_in_array = document.skip("[")
    while is_in_array or document.has_more():
        if is_in_array and document.skip("]"):
            is_in_array = False
            continue
        yield _json_row(*document.take_value())
        document.skip(",")


class _JsonDocument:
    """A position in a JSON file, of which only a part is in memory."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pieces = read_pieces(path, _PIECE_LENGTH)
        self._text = ""
        self._position = 0
        self._line = 1

    def has_more(self) -> bool:
        """Pass over whitespace, and return whether anything follows it."""
        while True:
            gap = _GAP.match(self._text, self._position)
            assert gap is not None
            self._move_to(gap.end())
            if self._position < len(self._text):
                return True
            if not self._read_more():
                return False

    def skip(self, character: str) -> bool:
        """Pass over the next character if it is this one, and return whether it was."""
        is_next = self.has_more() and self._text[self._position] == character
        self._position += is_next
        return is_next

    def take_value(self) -> tuple[int, str]:
        """Return the next value's first line and its text."""
        self.has_more()
        while True:
            try:
                _, end = json.JSONDecoder().raw_decode(self._text, self._position)
                break
            except (ValueError, RecursionError) as error:
                is_too_long = len(self._text) - self._position > MAX_LINE
                if is_too_long or not self._read_more():
                    self._move_to(getattr(error, "pos", self._position))
                    raise ValueError(
                        f"{self._path}, line {self._line}: not valid JSON, cut short, or an object "
                        f"of over {MAX_LINE:,} characters ({getattr(error, 'msg', error)})"
                    ) from None
        line, text = self._line, self._text[self._position : end]
        self._move_to(end)
        return line, text

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Drop the text that has been passed, and read on. Return false at the file's end."""
        rest = self._text[self._position :]
        pieces = []
        wanted = max(len(rest), _PIECE_LENGTH)  # doubling keeps a long object's time linear
        for piece in self._pieces:
            pieces.append(piece)
            wanted -= len(piece)
            if wanted <= 0:
                break
        if pieces:
            self._text, self._position = rest + "".join(pieces), 0
        return bool(pieces)


def _splits(line: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each delimiter, the line's commonest first, with the cells that it makes."""
    text = line[:100_000].replace("\0", "?")
    for delimiter in sorted(",;\t|", key=text.count, reverse=True):
        cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
        yield delimiter, [cell.strip() for cell in cells]


def _find_header(
    path: Path, key_columns: Collection[str], columns: Collection[str]
) -> _Header | None:
    """Return the first row that names a key column.

    A title such as "Images" does too. So a row gives way to a later one that names more columns,
    if no row of data has come between them.
    """
    best, best_count = None, 0
    for number, line in enumerate(itertools.islice(read_lines(path), _LINES_BEFORE_HEADER), 1):
        for delimiter, cells in _splits(line):
            if best and best.delimiter == delimiter and any(map(has_media_suffix, cells)):
                return best
            names = [field_name(cell[:1000]) for cell in cells]
            count = sum(name in columns for name in names)
            if count > best_count and any(name in key_columns for name in names):
                best, best_count = _Header(number, delimiter, names), count
                break
        if best_count > 1:
            break
    return best


def _csv(path: Path, header: _Header) -> Iterator[Row]:
    names = header.names
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"{path}, line {header.line}: two columns are named {repeated[0]!r}")
    body = itertools.islice(read_lines(path), header.line, None)
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    while True:
        line = header.line + reader.line_num + 1
        try:
            cells = list(map(str.strip, next(reader)))
        except StopIteration:
            return
        except csv.Error as error:
            raise ValueError(
                f"{path}, line {line}: not valid CSV; look for a stray quote ({error})"
            ) from None
        if any(cells) and not _repeats_header(cells, names):
            yield Row(line, _csv_fields(names, cells, header.delimiter), is_text=True)


def _repeats_header(cells: list[str], names: list[str]) -> bool:
    """Return whether a row is the header again, as it is where files were joined."""
    if len(cells) != len(names) or cells[0][:1].lower() != names[0][:1]:
        return False
    return all(field_name(cell[:1000]) == name for cell, name in zip(cells, names, strict=True))


def _csv_fields(names: list[str], cells: list[str], delimiter: str) -> dict[str, Any] | ValueError:
    """Return the cells by name, with None for an empty one."""
    try:
        check_decoded("".join(cells))
    except ValueError as error:
        return error
    if len(cells) == len(names) and all(names) and all(cells):
        return dict(zip(names, cells, strict=True))
    if any(cells[len(names) :]) or any(names[len(cells) :]):
        return ValueError(
            f"{len(cells)} cells under {len(names)} headers; a cell that holds {delimiter!r} needs "
            "quotes"
        )
    # A first column with no header is the row index that pandas and R write.
    return {
        name or f"column_{index + 1}": cell or None
        for index, (name, cell) in enumerate(zip(names, cells, strict=False))
        if name or (cell and index)
    }
