"""Progress on standard error: a bar on a terminal, and an occasional line in a log file."""

import os
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TextIO, TypeVar

from tqdm import tqdm

SECONDS_BETWEEN_LINES = 30
Item = TypeVar("Item")


def is_terminal(stream: TextIO) -> bool:
    """Whether what is written there can be redrawn."""
    return stream.isatty() and os.environ.get("TERM") != "dumb"


class Progress:
    """Counts finished work. Use it in a `with` block.

    Args:
        total: how many items there are, if that is known.
        label: the text before the count.
        unit: what an item is called.
        initial: how many an earlier run finished. They do not count towards the rate.
        leave: keep the bar on a terminal once it has ended.
        enabled: false shows nothing.
    """

    def __init__(
        self,
        total: int | None,
        label: str | None = None,
        unit: str = "request",
        *,
        initial: int = 0,
        leave: bool = True,
        enabled: bool = True,
    ) -> None:
        self._total = total
        self._label = label
        self._unit = unit
        self._initial = initial
        self._count = initial
        self._started = time.monotonic()
        self._last_line_time = self._started
        self._last_line_count: int | None = None
        self._bar = None
        if enabled and is_terminal(sys.stderr):
            self._bar = tqdm(total=total, desc=label, unit=unit, initial=initial, leave=leave)
        self._writes_lines = enabled and self._bar is None

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
        elif self._count != self._last_line_count:
            self._write_line()

    def update(self, finished: int = 1) -> None:
        self._count += finished
        if self._bar is not None:
            self._bar.update(finished)
        elif time.monotonic() - self._last_line_time >= SECONDS_BETWEEN_LINES:
            self._write_line()

    def track(self, items: Iterable[Item]) -> Iterator[Item]:
        """Yield the items, and count each once its turn is over."""
        for item in items:
            yield item
            self.update()

    def _write_line(self) -> None:
        if not self._writes_lines:
            return
        self._last_line_time = time.monotonic()
        self._last_line_count = self._count
        line = tqdm.format_meter(
            self._count,
            self._total,
            self._last_line_time - self._started,
            ncols=0,  # the figures, with no bar
            prefix=self._label or "",
            unit=self._unit,
            initial=self._initial,
        )
        print(line, file=sys.stderr, flush=True)
