"""Progress on standard error: a bar on a terminal, and an occasional line in a log file."""

import os
import sys
from collections.abc import Iterable, Iterator
from typing import TextIO, TypeVar

from tqdm import tqdm

SECONDS_BETWEEN_LINES = 30
Item = TypeVar("Item")


def is_terminal(stream: TextIO) -> bool:
    """Whether what is written there can be redrawn."""
    return stream.isatty() and os.environ.get("TERM") != "dumb"


class Progress(tqdm):
    """Counts finished work. Use it in a `with` block.

    Args:
        total: how many items there are, if that is known.
        label: the text before the count.
        unit: what an item is called.
        initial: how many an earlier run finished. They do not count towards the rate.
        leave: keep the bar on a terminal once it has ended.
        enabled: false shows nothing.
    """

    monitor_interval = 0  # tqdm would start a thread, even with nothing to show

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
        self._is_log = enabled and not is_terminal(sys.stderr)
        # A width of 0 gives the figures with no bar.
        for_a_log = {"mininterval": SECONDS_BETWEEN_LINES, "ncols": 0, "leave": False}
        style = for_a_log if self._is_log else {"leave": leave}
        super().__init__(
            desc=label,
            total=total,
            unit=unit,
            initial=initial,
            miniters=1,
            disable=not enabled,
            **style,
        )

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        """Redraw the bar, or add a line to the log. Return whether there is a bar to erase."""
        if not self._is_log:
            return super().display(msg, pos)
        is_closing = msg == ""
        if self.n > self.initial or is_closing:
            print(self, file=sys.stderr, flush=True)
        return False

    def track(self, items: Iterable[Item]) -> Iterator[Item]:
        """Yield the items, and count each once its turn is over."""
        for item in items:
            yield item
            self.update()
