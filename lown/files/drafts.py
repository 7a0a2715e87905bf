"""Removing the drafts that a killed run left, and never one that another run is writing.

Writers share a lock on the folder, which ends with their process. Whoever holds it alone therefore
knows that every draft there is stray.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_DRAFTS = f".{'[0-9a-f]' * 16}.lown"  # as `write_atomically` names them


@contextmanager
def drafting_in(folder: Path) -> Iterator[None]:
    """Keep a folder's drafts from being removed during the block."""
    with ExitStack() as stack:
        with suppress(OSError):  # where there are no locks, nothing is removed either
            stack.enter_context(_locked(folder, is_alone=False))
        yield


def remove_stray_drafts(folder: Path) -> None:
    """Remove a folder's drafts. If one is being written just now, a later run does it."""
    with suppress(OSError):
        if drafts := list(folder.glob(_DRAFTS)):
            with _locked(folder, is_alone=True):
                for draft in drafts:
                    draft.unlink(missing_ok=True)


@contextmanager
def _locked(folder: Path, is_alone: bool) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)  # Windows refuses this, before fcntl is missed
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_EX | fcntl.LOCK_NB) if is_alone else fcntl.LOCK_SH)
        yield
    finally:
        os.close(descriptor)
