"""Writing to a terminal: safely, and with the answer filling in as it is decoded."""

import os
import re
import shutil
import sys
import time
import unicodedata
from collections.abc import Sequence
from typing import TextIO

from lown.decoding.result import Result, Step
from lown.engine.answer_text import text_pieces
from lown.model import Model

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
    print(printable(" ".join(message.split("\n")), sys.stderr), file=sys.stderr)


def flops_text(flops: float) -> str:
    """As in "3.37 GFLOPs"."""
    for prefix, unit in (("P", 1e15), ("T", 1e12), ("G", 1e9)):
        if flops >= unit:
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


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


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


class LiveAnswer:
    """Redraws the response on standard error after each step, and erases it at the end."""

    def __init__(self, model: Model, pause: float) -> None:
        self._model, self._pause, self._rows = model, pause, 0

    def show(self, response: list[int], trace: list[Step]) -> None:
        columns, height = shutil.get_terminal_size()
        # Wrapped here, and cut to the screen, so that the rows to erase are known.
        rows = _wrapped(spans(self._model, response, trace), max(columns - 1, 2))[
            : max(height - 2, 1)
        ]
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


def _wrapped(text: Sequence[Span], columns: int) -> list[list[Span]]:
    rows: list[list[Span]] = [[]]
    used = 0
    for piece, style in text:
        for character in piece.replace("\t", " "):
            width = 2 if unicodedata.east_asian_width(character) in "WF" else 1
            if character == "\n" or used + width > columns:
                rows.append([])
                used = 0
            if character != "\n":
                rows[-1].append((character, style))
                used += width
    return rows
