"""Starts the `lown` command."""

import os
import signal
import sys


def _quit(*_: object) -> None:
    # Not an exception: torch's import can swallow one, or abort on it. Nothing is written yet.
    print("lown: interrupted", file=sys.stderr, flush=True)
    os._exit(130)


def start() -> int:
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:  # a job in the background ignores the signal
        signal.signal(signal.SIGINT, _quit)
    from lown.cli import main

    signal.signal(signal.SIGINT, handler)
    return main()


if __name__ == "__main__":
    raise SystemExit(start())
