"""transformers imports torchvision if it is installed, and one built for another torch fails."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lown.errors import one_line


@contextmanager
def explain_broken_torchvision() -> Iterator[None]:
    """Name torchvision as the cause of an error, which transformers hides under one of its own."""
    try:
        yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        frames = traceback.walk_tb(cause.__traceback__)
        if not any(frame.f_globals.get("__name__") == "torchvision" for frame, _ in frames):
            raise
        raise ValueError(
            f"torchvision cannot be imported beside torch {torch.__version__} ({one_line(cause)}), "
            "and transformers imports it. Install the torchvision that matches this torch, or "
            "uninstall it, since lown does not need it"
        ) from error
