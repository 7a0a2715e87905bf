"""Writing to a terminal: safely, and with the answer filling in as it is decoded."""

import os
import re
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, TextIO

from rich.console import Console
from rich.containers import Lines
from rich.live import Live
from rich.text import Text
from rich.theme import Theme

from lown.decoding.result import Result, Step
from lown.engine.answer_text import text_pieces
from lown.model import Model
from lown.progress import is_terminal

# Control characters but newline and tab, text-direction overrides, and undecodable bytes.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_STYLES = Theme({"plain": "none", "full": "bold yellow", "mask": "dim"})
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
    return max(_console(stream).width - 1, 2)


def has_colour(stream: TextIO) -> bool:
    return is_terminal(stream) and not os.environ.get("NO_COLOR")


def _console(stream: TextIO) -> Console:
    # rich's own reading of NO_COLOR would keep bold and dim text.
    colours: Literal["standard"] | None = "standard" if has_colour(stream) else None
    return Console(file=stream, theme=_STYLES, color_system=colours, no_color=False)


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


def print_answer(text: Sequence[Span], indent: str = "") -> None:
    """Print to a terminal's standard output, in colour and wrapped between words."""
    console = _console(sys.stdout)
    for row in wrapped(text, max(columns_of(sys.stdout) - len(indent), 2)):
        console.print(Text(indent) + row)


@contextmanager
def live_answer(model: Model, pause: float) -> Iterator[Callable[[list[int], list[Step]], None]]:
    """Yield a function that redraws a response on standard error. It is erased at the end."""
    live = Live(
        console=_console(sys.stderr), auto_refresh=False, transient=True, redirect_stdout=False
    )

    def show(response: list[int], trace: list[Step]) -> None:
        live.update(wrapped(spans(model, response, trace), columns_of(sys.stderr)), refresh=True)
        time.sleep(pause)

    with live:
        try:
            yield show
        finally:
            live.update("")  # or it is drawn whole once more, and what scrolls away stays


def wrapped(text: Sequence[Span], columns: int) -> Lines:
    """Return rows of at most `columns`. Only a word that is longer than a row is split."""
    rows = Text.assemble(*text).wrap(Console(), columns)
    for row in rows:
        row.rstrip()
    return rows
