"""Writing to a terminal: safely, and with the answer filling in as it is decoded."""

import os
import re
import shutil
import sys
import textwrap
import time
from collections.abc import Sequence
from typing import TextIO

from rich.console import Console
from rich.text import Text

from lown.decoding.result import Result, Step
from lown.engine.answer_text import text_pieces
from lown.model import Model
from lown.progress import is_terminal

# Control characters but newline and tab, text-direction overrides, and undecodable bytes.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_STYLES = {"plain": "{}", "full": "\x1b[1;33m{}\x1b[0m", "mask": "\x1b[2m{}\x1b[0m"}
Span = tuple[str, str]  # text, and its style


def printable(text: str, stream: TextIO | None = None) -> str:
    """Return text that cannot steer a terminal, in characters that the stream can encode."""
    safe = _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
    encoding = getattr(stream or sys.stdout, "encoding", None) or "utf-8"
    return safe.encode(encoding, "backslashreplace").decode(encoding)


def note(message: str) -> None:
    """Print one line on standard error."""
    print_paragraph(message, sys.stderr)


def print_paragraph(text: str, stream: TextIO | None = None) -> None:
    """Print one line, which on a terminal is wrapped between words. A long path stays whole."""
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
    """Return the width to wrap at: all but the last column, since filling that can add a row."""
    return max(_size_of(stream).columns - 1, 2)


def _size_of(stream: TextIO) -> os.terminal_size:
    try:
        own = os.get_terminal_size(stream.fileno())
    except (OSError, ValueError):
        own = os.terminal_size((0, 0))
    # This prefers COLUMNS and LINES, and then asks standard output, which may be a pipe.
    return shutil.get_terminal_size((own.columns or 80, own.lines or 24))


def flops_text(flops: float) -> str:
    """Return the number with its unit, as in "3.37 GFLOPs"."""
    for prefix, unit in (("P", 1e15), ("T", 1e12), ("G", 1e9)):
        if flops >= unit / 10:
            return f"{flops / unit:.2f} {prefix}FLOPs"
    return f"{flops / 1e6:.2f} MFLOPs"


def cost_line(model: Model, result: Result) -> str:
    """Return one sentence that says what an answer cost."""
    cost = result.cost
    forwards = f"{cost.full_forwards + cost.text_forwards} forwards"
    if cost.visual_tokens:
        forwards += f", of which {cost.full_forwards} read the image"
    return (
        f"It took {forwards}: {flops_text(cost.executed_flops or 0)} in {cost.seconds:.2f} s "
        f"({model.backend} backend, {model.device})"
    )


def spans(model: Model, tokens: Sequence[int], trace: Sequence[Step]) -> list[Span]:
    """Return each token's text, styled by whether a FULL step wrote it. A mask is a blank."""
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
    """Print to a terminal's standard output, in colour and wrapped between words."""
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
    """Return rows of at most `columns`. Only a word that is longer than a row is split."""
    whole = Text.assemble(*((piece.replace("\t", " "), style) for piece, style in text))
    rows = []
    for row in whole.wrap(Console(), columns):
        row.rstrip()
        rows.append([(row.plain[start:end], str(style)) for start, end, style in row.spans])
    return rows
