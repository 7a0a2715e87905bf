"""A warning about a request goes to its client, who can act on it, and stays out of the log."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_this_thread = threading.local()


@contextmanager
def route_warnings() -> Iterator[None]:
    """While a server runs. Python's warning filters belong to the process, not to a thread."""
    with warnings.catch_warnings():
        show_as_usual = warnings.showwarning

        def show(message: Warning | str, *details: Any, **named: Any) -> None:
            collected = getattr(_this_thread, "collected", None)
            if collected is None:
                show_as_usual(message, *details, **named)
            elif str(message) not in collected:
                collected.append(str(message))

        warnings.showwarning = show
        # By default each warning is shown once, which would tell only the first client.
        warnings.filterwarnings("always", category=UserWarning, module=r"lown\.")
        yield


@contextmanager
def collect_warnings() -> Iterator[list[str]]:
    """The texts of this thread's warnings, under `route_warnings`."""
    collected: list[str] = []
    _this_thread.collected = collected
    try:
        yield collected
    finally:
        _this_thread.collected = None
