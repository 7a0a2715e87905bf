"""The files that keep a card's timings: one for each op and shape."""

import hashlib
import json
import math
import os
import warnings
from pathlib import Path

import torch
import triton

from lown_kernels.choices import Timing
from lown_kernels.version import __version__


def timings_path(name: str, conditions: tuple) -> Path:
    """Return a path that changes with the conditions, and with the versions of the code."""
    user_caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    folder = Path(os.environ.get("LOWN_CACHE_DIR") or user_caches / "lown").expanduser()
    versions = (__version__, torch.__version__, triton.__version__)
    digest = hashlib.sha256(repr((conditions, versions)).encode()).hexdigest()[:16]
    return folder / f"{name}-{digest}.json"


def read_timings(path: Path) -> dict[int, Timing]:
    """Return the timings by size. An absent or damaged file has none: they can be made again."""
    try:
        stored = json.loads(path.read_bytes())
        timings = {int(size): Timing(**fields) for size, fields in stored.items()}
        return timings if all(map(_has_times, timings.values())) else {}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def _has_times(timing: Timing) -> bool:
    times = [*timing.ms.values(), *timing.planning_ms.values()]
    if timing.dense_ms is not None:
        times.append(timing.dense_ms)
    return all(0 < ms < math.inf for ms in times)


def write_timings(path: Path, timings: dict[int, Timing]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({size: timing._asdict() for size, timing in timings.items()}))
    except OSError as error:
        warnings.warn(
            f"lown will tune again next time, since it cannot write to {path.parent} "
            f"({error.strerror}); set LOWN_CACHE_DIR to a folder that it can write to",
            stacklevel=1,
        )
