"""Times one case: the device's time for each implementation, apart from the host's."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lown_kernels.bench.cases import Case
from lown_kernels.bench.implementations import (
    LOWN,
    RECIPE,
    check_result,
    implementation,
)
from lown_kernels.errors import one_line

Call = Callable[[], Any]
# Takes one short measurement, and returns the seconds of one call.
Timer = Callable[[], float]

# A GPU takes several sets of inputs in turn, so that a large one does not stay in its cache.
_INPUT_SETS_ON_GPU = 4
_CALLS_PER_GRAPH = 32
# So few launches never fill the GPU's queue, which would make the host wait.
_CALLS_PER_HOST_TURN = 8
_SECONDS_PER_CPU_TURN = 0.004


@torch.inference_mode()
def time_case(
    case: Case, device: torch.device, names: Sequence[str], rounds: int
) -> dict[str, Any]:
    """Check each named implementation, and return its times in microseconds.

    A baseline that fails is listed under "left_out". An error of the op itself is raised.
    """
    torch.manual_seed(0)
    on_gpu = device.type == "cuda"
    input_sets = [case.make_calls(device) for _ in range(_INPUT_SETS_ON_GPU if on_gpu else 1)]
    timers: dict[tuple[str, str], Timer] = {}
    left_out = {}
    for name in names:
        try:
            calls = [call for each in input_sets if (call := implementation(name, each))]
            if not calls:
                continue
            check_result(name, calls[0](), input_sets[0])
            if not on_gpu:
                timers["device_us", name] = _cpu_timer(calls[0])
                continue
            if not (name == RECIPE and input_sets[0].recipe_reads_back):
                timers["device_us", name] = _graph_timer(calls)
            timers["host_us", name] = _host_timer(calls[0])
        except Exception as error:
            if name == LOWN:
                raise
            left_out[name] = one_line(error)

    # The implementations take turns, so that a drift in the machine's speed touches them all.
    seconds: dict[tuple[str, str], list[float]] = {key: [] for key in timers}
    for _ in range(rounds):
        for key, timer in timers.items():
            seconds[key].append(timer())

    result: dict[str, Any] = {"op": case.op, "size": case.size, "device_us": {}, "host_us": {}}
    for (clock, name), samples in seconds.items():
        result[clock][name] = round(1e6 * statistics.median(samples), 2)
    return result | {"left_out": left_out}


def _seconds_per_call(call: Call, num_calls: int) -> float:
    started = time.perf_counter()
    for _ in range(num_calls):
        call()
    return (time.perf_counter() - started) / num_calls


def _cpu_timer(call: Call) -> Timer:
    """Time the whole call, since a CPU is both the host and the device."""
    num_calls = max(int(_SECONDS_PER_CPU_TURN / _seconds_per_call(call, 1)), 1)
    return lambda: _seconds_per_call(call, num_calls)


def _host_timer(call: Call) -> Timer:
    """Time the Python call and its launches, with no wait for the GPU."""

    def timer() -> float:
        torch.cuda.synchronize()
        return _seconds_per_call(call, _CALLS_PER_HOST_TURN)

    return timer


def _graph_timer(calls: Sequence[Call]) -> Timer:
    """Time the replay of a CUDA graph, which runs the calls' kernels with no Python."""
    for call in calls:
        call()  # nothing may compile during the capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in itertools.islice(itertools.cycle(calls), _CALLS_PER_GRAPH):
            call()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    # The default argument keeps the calls alive, since the graph points to their inputs.
    def timer(_: Sequence[Call] = calls) -> float:
        graph.replay()  # while this one runs, the host launches the next
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / _CALLS_PER_GRAPH

    return timer
