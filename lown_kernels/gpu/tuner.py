"""The tuner: it checks an op's candidates on the user's own card, times them, and keeps that."""

import logging
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
import triton.testing
from torch import Tensor

from lown_kernels.choices import Timing
from lown_kernels.errors import BackendError, one_line
from lown_kernels.gpu.timings import read_timings, timings_path, write_timings

Run = Callable[[], Tensor]


@dataclass(frozen=True)
class Case:
    """An op's inputs at one size, with each way to run it on them."""

    runs: Mapping[str, Run]  # by candidate, the safest first
    is_right: Callable[[Tensor], bool]
    # For each candidate that plans for every new shape: a run on a shape that it has not met.
    new_shape_runs: Mapping[str, Run] = field(default_factory=dict)
    dense: Run | None = None  # timed for comparison, and never chosen


class Workload(Protocol):
    """An op with all its sizes fixed but one. It is hashable, and its name tells those sizes."""

    @property
    def name(self) -> str: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def sizes(self) -> Sequence[int]: ...

    def case(self, size: int) -> Case: ...


_logger = logging.getLogger("lown_kernels")
_lock = threading.Lock()
_timings: dict[Workload, dict[int, Timing]] = {}


def tune(op: str, workloads: Sequence[Workload]) -> list[dict[int, Timing]]:
    """Return, for each workload on one GPU, the timings by size of the candidates that work.

    Every process checks the candidates, which also builds them. Timings are read from the disk
    where they can be. A candidate that fails at one size is left out of all these workloads.
    """
    with _lock, torch.cuda.device(workloads[0].device), torch.autocast("cuda", enabled=False):
        due = [workload for workload in dict.fromkeys(workloads) if workload not in _timings]
        if due:
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError(f"{op} cannot be tuned during a CUDA graph's capture")
            _timings.update(_check_and_time(op, due))
        return [_timings[workload] for workload in workloads]


def first_working(op: str, case: Case) -> str:
    """Return the safest candidate that passes its check, for work too small to be worth timing."""
    problems: dict[str, str] = {}
    for name, run in case.runs.items():
        problem = _problem(run, case.is_right)
        if problem is None:
            _warn_of(op, problems)
            return name
        problems[name] = problem
    raise _nothing_works(op, problems)


def _check_and_time(op: str, workloads: list[Workload]) -> dict[Workload, dict[int, Timing]]:
    card = torch.cuda.get_device_name(workloads[0].device)
    paths = {each: timings_path(each.name, (card, each.dtype, each.sizes)) for each in workloads}
    timings = {workload: read_timings(path) for workload, path in paths.items()}
    if not all(timings.values()):
        _logger.warning(f"lown is tuning {op} for this {card}, which it does once")

    # 1. Check every candidate at the real shapes: a race in a pipeline needs a long loop to show.
    problems: dict[str, str] = {}
    offered = {
        workload: {size: _check(workload.case(size), problems) for size in workload.sizes}
        for workload in workloads
    }

    def working(names: Sequence[str]) -> list[str]:
        if all(name in problems for name in names):
            raise _nothing_works(op, problems)
        return [name for name in names if name not in problems]

    # 2. Time those that passed, unless the disk has the timings of exactly those.
    for workload in workloads:
        passed = {size: working(names) for size, names in offered[workload].items()}
        if passed != {size: list(timing.ms) for size, timing in timings[workload].items()}:
            timings[workload] = {
                size: _time(workload.case(size), problems) for size in workload.sizes
            }
            write_timings(paths[workload], timings[workload])

    # 3. Leave out any that failed only while it was being timed.
    for workload in workloads:
        for size, timing in timings[workload].items():
            ms = {name: timing.ms[name] for name in working(offered[workload][size])}
            timings[workload][size] = timing._replace(ms=ms)
    _warn_of(op, problems)
    return timings


def _check(case: Case, problems: dict[str, str]) -> list[str]:
    """Add the candidates that fail to `problems`, and return the names of all that were offered."""
    for name, run in case.runs.items():
        if name not in problems and (problem := _problem(run, case.is_right)):
            problems[name] = problem
    return list(case.runs)


def _problem(run: Run, is_right: Callable[[Tensor], bool]) -> str | None:
    try:
        result = run()
    except Exception as error:  # the compiler's and the driver's errors have no common base
        return f"failed ({one_line(error)})"
    problem = None if is_right(result) else "did not match the reference"
    # The next candidate may be given this memory, and must not pass by leaving it unwritten.
    result.fill_(torch.nan)
    return problem


def _time(case: Case, problems: dict[str, str]) -> Timing:
    """Time the candidates that have no problem, and add any that fails now to `problems`."""
    ms, planning_ms = {}, {}
    for name, run in case.runs.items():
        if name in problems:
            continue
        try:
            ms[name] = _device_ms(run)
            if name in case.new_shape_runs:
                planning_ms[name] = _host_ms(case.new_shape_runs[name])
        except Exception as error:  # as in a check
            problems[name] = f"failed ({one_line(error)})"
    return Timing(ms, planning_ms, _device_ms(case.dense) if case.dense else None)


def _device_ms(run: Run) -> float:
    """Return the device's time. Each call finds the L2 cache cold, as it would in a model."""
    return triton.testing.do_bench(run, warmup=5, rep=20, return_mode="median")


def _host_ms(run: Run) -> float:
    """Return how long one call holds the host. A plan is made there, before anything is queued."""
    started = time.perf_counter()
    run()
    return 1000 * (time.perf_counter() - started)


def _warn_of(op: str, problems: dict[str, str]) -> None:
    if problems:
        message = f"lown is running without some kernels for {op}: {_listed(problems)}"
        warnings.warn(message, stacklevel=2)


def _nothing_works(op: str, problems: dict[str, str]) -> BackendError:
    return BackendError(f"no kernel for {op} runs on this GPU: {_listed(problems)}")


def _listed(problems: dict[str, str]) -> str:
    (name, problem), *others = problems.items()
    also = f"; also left out: {', '.join(name for name, _ in others)}" if others else ""
    return f"{name} {problem}{also}"
