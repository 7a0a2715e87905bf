"""What the tuner is offered for `w8a8_matmul`, and which candidate then takes each matmul."""

import bisect
import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lown_kernels.choices import Choice
from lown_kernels.gpu import tuner
from lown_kernels.gpu.launching import INTERPRETED, architecture
from lown_kernels.gpu.w8a8 import INT_MM, Candidate, Tile, candidates_for, launch_w8a8
from lown_kernels.reference import w8a8 as reference

WeightShape = tuple[int, int]  # out_features, in_features

# A matmul belongs to the first of these sizes that holds its rows, or else to the last. Each size
# is timed at rows that no tile divides, since a round number flatters the tiles that it fills.
TIMED_ROWS = {32: 29, 64: 57, 128: 117, 192: 168, 256: 233, 512: 441, 1024: 905, 3072: 3097}
# A smaller weight's matmul takes about as long as its launch, under any tile.
_MIN_WEIGHTS_TO_TIME = 2**22
# Each tile of rows reads the whole weight, so a shape that needs more tiles than this is not timed.
_MAX_TILES_DOWN = 32
# Every tile's step divides this, so widths that are equal modulo it share their builds.
_LONGEST_STEP = 256
_OP = "w8a8_matmul"

# For each tuned weight, the candidate of each size.
_chosen: dict[tuple[torch.device, torch.dtype, WeightShape], list[Candidate]] = {}
# For weights that are not timed, by their width modulo `_LONGEST_STEP`.
_untimed: dict[tuple[torch.device, torch.dtype, int], Candidate] = {}


@dataclass(frozen=True)
class Matmul:
    """The matmuls with one weight, as a workload of the tuner."""

    shape: WeightShape
    dtype: torch.dtype
    device: torch.device

    @property
    def name(self) -> str:
        return f"w8a8-{self.shape[0]}x{self.shape[1]}"

    @property
    def sizes(self) -> Sequence[int]:
        return tuple(TIMED_ROWS)

    def case(self, size: int) -> tuner.Case:
        safest, *others = candidates_for(architecture(self.device))
        suitable = [candidate for candidate in others if _suits(candidate, size)]
        return self.case_of(TIMED_ROWS[size], [safest, *suitable])

    def case_of(self, num_rows: int, candidates: Sequence[Candidate]) -> tuner.Case:
        out_features, in_features = self.shape
        generator = torch.Generator(self.device).manual_seed(num_rows)
        values, scales = _random_rows(num_rows, in_features, generator)
        weight_values, weight_scales = _random_rows(out_features, in_features, generator)
        bias = weight_scales.to(self.dtype)
        operands = (values, scales, weight_values, weight_scales, bias)
        expected = bias.new_empty(num_rows, out_features)
        reference.w8a8_matmul(*operands, expected)
        result = torch.full_like(expected, torch.nan)

        def run(candidate: Candidate) -> Tensor:
            launch_w8a8(*operands, result, candidate)
            return result

        dense_rows, dense_weight = values.to(self.dtype).div_(2**14), weight_values.to(self.dtype)
        return tuner.Case(
            runs={str(candidate): functools.partial(run, candidate) for candidate in candidates},
            is_right=expected.equal,
            dense=functools.partial(torch.mm, dense_rows, dense_weight.T, out=result),
        )


def choose_w8a8(num_rows: int, weight_values: Tensor, dtype: torch.dtype) -> Candidate:
    """Return the fastest way to run this matmul, tuning first if that is due and possible."""
    device = weight_values.device
    shape = (weight_values.shape[0], weight_values.shape[1])
    key = (device, dtype, shape)
    if key not in _chosen:
        if not _is_worth_timing(shape, device) or _is_capturing(device):
            return _untimed_candidate(device, dtype, shape[1] % _LONGEST_STEP)
        tune_w8a8([shape], device, dtype)
    place = min(bisect.bisect_left(list(TIMED_ROWS), num_rows), len(TIMED_ROWS) - 1)
    return _chosen[key][place]


def tune_w8a8(
    shapes: Sequence[WeightShape], device: torch.device, dtype: torch.dtype
) -> dict[int, float]:
    """Return the speed-up over dense matmuls at each of `TIMED_ROWS`, and warn if it is none."""
    shapes = [shape for shape in shapes if _is_worth_timing(shape, device)]
    if not shapes:
        return {}
    tuned = tuner.tune(_OP, [Matmul(shape, dtype, device) for shape in shapes])
    for shape, by_size in zip(shapes, tuned, strict=True):
        names = [timing.choose().name for timing in by_size.values()]
        _chosen[device, dtype, shape] = [_named(name, device) for name in names]

    speedups = {}
    for size in TIMED_ROWS:
        timings = [by_size[size] for by_size in tuned]
        dense_ms = sum(timing.dense_ms or 0 for timing in timings)
        speedups[size] = dense_ms / sum(timing.ms[timing.choose().name] for timing in timings)
    if (speedup := speedups[max(TIMED_ROWS)]) < 1:
        warnings.warn(
            f"on this {torch.cuda.get_device_name(device)}, w8a8 matmuls run at {speedup:.2f} "
            f"times the speed of those in {str(dtype).removeprefix('torch.')}, so they save "
            "memory and cost time",
            stacklevel=3,
        )
    return speedups


def w8a8_choices(shape: WeightShape, device: torch.device, dtype: torch.dtype) -> dict[int, Choice]:
    if not _is_worth_timing(shape, device):
        return {}
    (by_size,) = tuner.tune(_OP, [Matmul(shape, dtype, device)])
    return {size: timing.choose() for size, timing in by_size.items()}


def _untimed_candidate(device: torch.device, dtype: torch.dtype, odd_columns: int) -> Candidate:
    """Return the first tile or, if that fails a check, torch's matmul."""
    key = (device, dtype, odd_columns)
    if key not in _untimed:
        safest = candidates_for(architecture(device))[0]
        if device.type != "cuda" or INTERPRETED or _is_capturing(device):
            return safest
        matmul = Matmul((272, 2 * _LONGEST_STEP + odd_columns), dtype, device)
        name = tuner.first_working(_OP, matmul.case_of(130, [safest, INT_MM]))
        _untimed[key] = _named(name, device)
    return _untimed[key]


def _named(name: str, device: torch.device) -> Candidate:
    return next(each for each in candidates_for(architecture(device)) if str(each) == name)


def _suits(candidate: Candidate, size: int) -> bool:
    if not isinstance(candidate, Tile):
        return True
    return candidate.block_m <= size <= _MAX_TILES_DOWN * candidate.block_m


def _is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _is_worth_timing(shape: WeightShape, device: torch.device) -> bool:
    out_features, in_features = shape
    is_large = out_features * in_features >= _MIN_WEIGHTS_TO_TIME
    return device.type == "cuda" and not INTERPRETED and is_large


def _random_rows(num_rows: int, width: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return values and scales. Zeros would draw less power, and so be timed at a higher clock."""
    values = torch.empty(num_rows, width, dtype=torch.int8, device=generator.device)
    scales = values.new_empty(num_rows, dtype=torch.float32)
    values.random_(-127, 128, generator=generator)
    scales.uniform_(0, 0.01, generator=generator)
    return values, scales
