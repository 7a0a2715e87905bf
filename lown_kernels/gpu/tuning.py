"""Choosing the int8 matmul's tiles by timing them on the user's own card."""

import bisect
import functools
import logging
import threading
import warnings
from collections.abc import Callable, Sequence

import torch
import triton.testing
from torch import Tensor

from lown_kernels.errors import BackendError, one_line
from lown_kernels.gpu.launching import INTERPRETED, architecture
from lown_kernels.gpu.timings import Timing, WeightShape, read_timings, timings_path, write_timings
from lown_kernels.gpu.w8a8 import Tile, launch_w8a8, tiles_for
from lown_kernels.reference import w8a8 as reference

# A matmul takes the tile of the first of these that holds its rows, or else of the last.
TIMED_ROWS = (32, 64, 128, 192, 256, 512, 1024, 3072)
# A smaller weight's matmul takes about as long as its launch, under any tile.
_MIN_WEIGHTS_TO_TIME = 2**22
# Each tile of rows reads the whole weight, so a shape that needs more tiles than this is not timed.
_MAX_TILES_DOWN = 32
# Every tile's step divides this, so widths that are equal modulo it share their builds.
_LONGEST_STEP = 256

_logger = logging.getLogger("lown_kernels")
_lock = threading.Lock()
_timings: dict[tuple[torch.device, torch.dtype, WeightShape], list[Timing]] = {}


def choose_tile(num_rows: int, weight_values: Tensor, dtype: torch.dtype) -> Tile:
    """Return the fastest tile for this matmul, tuning first if that is due and possible."""
    device = weight_values.device
    shape = (weight_values.shape[0], weight_values.shape[1])
    key = (device, dtype, shape)
    if key not in _timings:
        if not _is_worth_timing(shape, device) or torch.cuda.is_current_stream_capturing():
            return tiles_for(architecture(device))[0]
        tune([shape], device, dtype)
    place = min(bisect.bisect_left(TIMED_ROWS, num_rows), len(TIMED_ROWS) - 1)
    return _timings[key][place].tile


def tune(
    shapes: Sequence[WeightShape], device: torch.device, dtype: torch.dtype
) -> dict[int, float]:
    """Return the speed-up over dense matmuls at each of `TIMED_ROWS`, and warn if it is none."""
    shapes = [shape for shape in shapes if _is_worth_timing(shape, device)]
    if not shapes:
        return {}
    card = torch.cuda.get_device_name(device)
    with _lock, torch.cuda.device(device):
        _load_or_measure(shapes, card, device, dtype)

    speedups = {}
    for place, num_rows in enumerate(TIMED_ROWS):
        timings = [_timings[device, dtype, shape][place] for shape in shapes]
        dense_ms = sum(timing.dense_ms for timing in timings)
        speedups[num_rows] = dense_ms / sum(timing.ms for timing in timings)
    if (speedup := speedups[TIMED_ROWS[-1]]) < 1:
        warnings.warn(
            f"on this {card}, w8a8 matmuls run at {speedup:.2f} times the speed of those in "
            f"{str(dtype).removeprefix('torch.')}, so they save memory and cost time",
            stacklevel=3,
        )
    return speedups


def _is_worth_timing(shape: WeightShape, device: torch.device) -> bool:
    out_features, in_features = shape
    is_large = out_features * in_features >= _MIN_WEIGHTS_TO_TIME
    return device.type == "cuda" and not INTERPRETED and is_large


def _load_or_measure(
    shapes: Sequence[WeightShape], card: str, device: torch.device, dtype: torch.dtype
) -> None:
    """Fill `_timings` for the shapes, from the disk where it can."""
    paths = {
        shape: timings_path(card, dtype, shape, tiles_for(architecture(device)))
        for shape in shapes
        if (device, dtype, shape) not in _timings
    }
    stored = {shape: read_timings(path, TIMED_ROWS) for shape, path in paths.items()}
    if None in stored.values():
        _logger.warning(f"lown is tuning its w8a8 matmuls for this {card}, which it does once")
    for shape, timings in stored.items():
        tiles = _working_tiles(device, dtype, shape[1] % _LONGEST_STEP)
        if timings is None or any(timing.tile not in tiles for timing in timings):
            timings = _measure(shape, tiles, device, dtype)
            write_timings(paths[shape], timings)
        _timings[device, dtype, shape] = timings


def _random_rows(num_rows: int, in_features: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return values and scales. Zeros would draw less power, and so be timed at a higher clock."""
    generator = torch.Generator(device).manual_seed(num_rows)
    values = torch.empty(num_rows, in_features, dtype=torch.int8, device=device)
    scales = torch.empty(num_rows, dtype=torch.float32, device=device)
    values.random_(-127, 128, generator=generator)
    scales.uniform_(0, 0.01, generator=generator)
    return values, scales


@functools.cache
def _working_tiles(device: torch.device, dtype: torch.dtype, odd_columns: int) -> list[Tile]:
    """Build each tile, and return those that give exactly the reference's result."""
    width = 2 * _LONGEST_STEP + odd_columns
    operands = (*_random_rows(130, width, device), *_random_rows(272, width, device), None)
    expected = torch.empty(130, 272, dtype=dtype, device=device)
    reference.w8a8_matmul(*operands, expected)

    working, problems = [], []
    for tile in tiles_for(architecture(device)):
        result = torch.zeros_like(expected)
        try:
            launch_w8a8(*operands, result, tile)
        except Exception as error:  # the compiler's and the driver's errors have no common base
            problems.append(f"{tile} failed ({one_line(error)})")
            continue
        if torch.equal(result, expected):
            working.append(tile)
        else:
            problems.append(f"{tile} did not match the reference")
    if not working:
        raise BackendError(f"w8a8_matmul cannot run on {device}: {problems[0]}")
    if problems:
        warnings.warn(f"lown is running without some w8a8 tiles: {problems[0]}", stacklevel=2)
    return working


def _measure(
    shape: WeightShape, tiles: Sequence[Tile], device: torch.device, dtype: torch.dtype
) -> list[Timing]:
    """Time the tiles, and the dense matmul, at each of `TIMED_ROWS`."""
    out_features, in_features = shape
    weight_values, weight_scales = _random_rows(out_features, in_features, device)
    all_values, all_scales = _random_rows(TIMED_ROWS[-1], in_features, device)
    all_results = torch.empty(TIMED_ROWS[-1], out_features, dtype=dtype, device=device)
    dense_weight, all_dense_rows = weight_values.to(dtype), all_values.to(dtype).div_(2**14)

    timings = []
    for num_rows in TIMED_ROWS:
        result = all_results[:num_rows]
        operands = (all_values[:num_rows], all_scales[:num_rows], weight_values, weight_scales)
        suitable = [
            tile for tile in tiles if tile.block_m <= num_rows <= _MAX_TILES_DOWN * tile.block_m
        ]
        tile_ms = {
            tile: _milliseconds(functools.partial(launch_w8a8, *operands, None, result, tile))
            for tile in suitable or tiles
        }
        dense = functools.partial(torch.mm, all_dense_rows[:num_rows], dense_weight.T, out=result)
        fastest = min(tile_ms, key=tile_ms.__getitem__)
        timings.append(Timing(num_rows, fastest, tile_ms[fastest], _milliseconds(dense)))
    return timings


def _milliseconds(matmul: Callable[[], object]) -> float:
    """Return the device's time. Each call finds the L2 cache cold, as it would in a model."""
    return triton.testing.do_bench(matmul, warmup=5, rep=20, return_mode="median")
