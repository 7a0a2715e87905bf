"""Stopping a compile from another thread, once nobody wants its result."""

import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar

POLL_SECONDS = 0.05
_stop: ContextVar[threading.Event | None] = ContextVar("stop", default=None)


@contextmanager
def stopped_by(stop: threading.Event) -> Iterator[None]:
    """Make this thread's compiles, and its waits for one, raise `CancelledError` at `stop`."""
    token = _stop.set(stop)
    try:
        yield
    finally:
        _stop.reset(token)


def raise_if_stopped() -> None:
    stop = _stop.get()
    if stop is not None and stop.is_set():
        raise CancelledError


@contextmanager
def holding(lock: "threading.Lock | threading.Semaphore") -> Iterator[None]:
    """Hold a lock, after a wait that can be stopped."""
    while not lock.acquire(timeout=POLL_SECONDS):
        raise_if_stopped()
    try:
        yield
    finally:
        lock.release()
