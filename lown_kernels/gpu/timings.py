"""The files that keep a card's timings of the int8 matmul: one for each shape of weight."""

import hashlib
import json
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import triton

from lown_kernels.gpu.w8a8 import Tile
from lown_kernels.version import __version__

WeightShape = tuple[int, int]  # out_features, in_features


class Timing(NamedTuple):
    """The fastest tile for a number of rows, with its time and the dense matmul's."""

    num_rows: int
    tile: Tile
    ms: float
    dense_ms: float


def timings_path(card: str, dtype: torch.dtype, shape: WeightShape, tiles: Sequence[Tile]) -> Path:
    """Return a path that changes with all that could change the timings."""
    user_caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    folder = Path(os.environ.get("LOWN_CACHE_DIR") or user_caches / "lown").expanduser()
    conditions = (card, dtype, tiles, __version__, torch.__version__, triton.__version__)
    digest = hashlib.sha256(repr(conditions).encode()).hexdigest()[:16]
    return folder / f"w8a8-{shape[0]}x{shape[1]}-{digest}.json"


def read_timings(path: Path, timed_rows: Sequence[int]) -> list[Timing] | None:
    """Return `None` for a file that is absent or damaged, since its timings can be made again."""
    try:
        timings = [
            Timing(row["num_rows"], Tile(*map(int, row["tile"])), row["ms"], row["dense_ms"])
            for row in json.loads(path.read_bytes())
        ]
        is_whole = [timing.num_rows for timing in timings] == list(timed_rows)
        has_times = all(timing.ms > 0 and timing.dense_ms > 0 for timing in timings)
    except (OSError, ValueError, TypeError, KeyError):
        return None
    return timings if is_whole and has_times else None


def write_timings(path: Path, timings: Sequence[Timing]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps([timing._asdict() for timing in timings]))
    except OSError as error:
        warnings.warn(
            f"lown will tune again next time, since it cannot write to {path.parent} "
            f"({error.strerror}); set LOWN_CACHE_DIR to a folder that it can write to",
            stacklevel=1,
        )
