"""Writing to a terminal: safely, and with the answer filling in as it is decoded."""

import itertools
import os
import re
import shutil
import sys
import textwrap
import time
import unicodedata
from collections.abc import Sequence
from typing import TextIO

from lown.decoding.result import Result, Step
from lown.engine.answer_text import text_pieces
from lown.model import Model
from lown.progress import is_terminal

# Control characters but newline and tab, text-direction overrides, and undecodable bytes.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_STYLES = {"plain": "{}", "full": "\x1b[1;33m{}\x1b[0m", "mask": "\x1b[2m{}\x1b[0m"}
Span = tuple[str, str]  # text, and its style


def printable(text: str, stream: TextIO | None = None) -> str:
    """Text that cannot steer a terminal, in characters that the stream can encode."""
    safe = _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
    encoding = getattr(stream or sys.stdout, "encoding", None) or "utf-8"
    return safe.encode(encoding, "backslashreplace").decode(encoding)


def note(message: str) -> None:
    """One line on standard error."""
    print_paragraph(message, sys.stderr)


def print_paragraph(text: str, stream: TextIO | None = None) -> None:
    """One line, which on a terminal is wrapped between words. A long path stays whole."""
    stream = stream or sys.stdout
    line = printable(text.replace("\n", " "), stream)
    if is_terminal(stream):
        indent = " " * (len(line) - len(line.lstrip(" ")))
        line = textwrap.fill(
            line,
            columns_of(stream),
            subsequent_indent=indent,
            break_long_words=False,
            break_on_hyphens=False,
        )
    print(line, file=stream, flush=True)


def columns_of(stream: TextIO) -> int:
    """The width to wrap at. The last column stays free, since some terminals wrap on filling it."""
    return max(_size_of(stream).columns - 1, 2)


def _size_of(stream: TextIO) -> os.terminal_size:
    try:
        own = os.get_terminal_size(stream.fileno())
    except (OSError, ValueError):
        own = os.terminal_size((0, 0))
    # This prefers COLUMNS and LINES, and then asks standard output, which may be a pipe.
    return shutil.get_terminal_size((own.columns or 80, own.lines or 24))


def flops_text(flops: float) -> str:
    """As in "3.37 GFLOPs"."""
    for prefix, unit in (("P", 1e15), ("T", 1e12), ("G", 1e9)):
        if flops >= unit / 10:
            return f"{flops / unit:.2f} {prefix}FLOPs"
    return f"{flops / 1e6:.2f} MFLOPs"


def cost_line(model: Model, result: Result) -> str:
    """What an answer cost. Its share is not of the baseline's cost, which may stop early too."""
    cost = result.cost
    return (
        f"{cost.full_forwards} FULL + {cost.text_forwards} TEXT-ONLY forwards: "
        f"{flops_text(cost.executed_flops or 0)} executed, {cost.relative_flops:.3f} of the cost "
        f"of a FULL forward at every scheduled step, {cost.seconds:.2f} s "
        f"({model.backend} backend, {model.device})"
    )


def spans(model: Model, tokens: Sequence[int], trace: Sequence[Step]) -> list[Span]:
    full = {position for step in trace if step.route == "full" for position in step.positions}
    pieces = text_pieces(model.parts, tokens)
    return [
        (" _", "mask")
        if token == model.mask_id
        else (printable(piece), "full" if i in full else "plain")
        for i, (token, piece) in enumerate(zip(tokens, pieces, strict=True))
    ]


def styled(text: Sequence[Span]) -> str:
    if os.environ.get("NO_COLOR"):
        return "".join(piece for piece, _ in text)
    return "".join(_STYLES[style].format(piece) for piece, style in text if piece)


def print_answer(text: Sequence[Span], indent: str = "") -> None:
    """On a terminal's standard output: in colour, and wrapped between words."""
    for row in wrapped(text, max(columns_of(sys.stdout) - len(indent), 2)):
        print(indent + styled(row), flush=True)


class LiveAnswer:
    """Redraws the response on standard error after each step, and erases it at the end."""

    def __init__(self, model: Model, pause: float) -> None:
        self._model = model
        self._pause = pause
        self._rows = 0

    def show(self, response: list[int], trace: list[Step]) -> None:
        # Wrapped here, and cut to the screen, so that the rows to erase are known.
        rows = wrapped(spans(self._model, response, trace), columns_of(sys.stderr))
        rows = rows[: max(_size_of(sys.stderr).lines - 2, 1)]
        self.erase()
        sys.stderr.write("".join(styled(row) + "\n" for row in rows))
        sys.stderr.flush()
        self._rows = len(rows)
        time.sleep(self._pause)

    def erase(self) -> None:
        if self._rows:
            sys.stderr.write(f"\r\x1b[{self._rows}A\x1b[J")
            sys.stderr.flush()
            self._rows = 0


def wrapped(text: Sequence[Span], columns: int) -> list[list[Span]]:
    """Rows of at most `columns`. Only a word that is longer than a row is split."""
    # Each character, with its style and the number of the span that it came from.
    characters = [
        (character, style, number)
        for number, (piece, style) in enumerate(text)
        for character in piece.replace("\t", " ")
    ]
    rows: list[list[tuple[str, str, int]]] = [[]]
    used = 0
    for entry in characters:
        character = entry[0]
        overflows = used + _width(character) > columns
        if character == "\n" or (overflows and character == " "):
            rows.append([])
            used = 0
            continue
        if overflows:
            row = rows[-1]
            last_space = "".join(each[0] for each in row).rfind(" ")
            unfinished_word = []
            if last_space > 0:
                unfinished_word = row[last_space + 1 :]
                del row[last_space:]
            rows.append(unfinished_word)
            used = sum(_width(each[0]) for each in unfinished_word)
        rows[-1].append(entry)
        used += _width(character)
    return [_joined(row) for row in rows]


def _joined(row: Sequence[tuple[str, str, int]]) -> list[Span]:
    groups = itertools.groupby(row, key=lambda entry: entry[1:])
    return [("".join(entry[0] for entry in group), style) for (style, _), group in groups]


def _width(character: str) -> int:
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1
