"""CUDA graphs of whole short iterations, from the embedding to the selection.

A graph holds addresses, and no request's state: every token, length and cache slot arrives in
its one upload. So a model keeps its graphs, and every engine and thread shares them.

A graph also holds the address of its stream's cuBLAS workspace. torch frees that when it destroys
any graph of that stream (pytorch issue 193402), and `torch.compile`'s own graphs free every one. So
a model's graphs have a stream to themselves, and its workspace lies in a pool that is never freed.
"""

import functools
import gc
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lown.decoding import transfer
from lown.errors import is_out_of_memory, one_line

# An iteration's work on the device: from its uploaded arrays to the one tensor that is read back.
Compute = Callable[[Mapping[str, Tensor]], Tensor]

# A capture costs a few eager iterations, so a shape must first show that it recurs.
_USES_BEFORE_CAPTURE = 2
# A shape whose capture lacked memory runs eagerly this many times before it is tried again.
_USES_BEFORE_RETRY = 256
MAX_GRAPHS = 64
_MAX_SHAPES_COUNTED = 1024
_one_capture_at_a_time = threading.Lock()  # torch allows no more in a process
_STREAMS_IN_TORCHS_POOL = 32
_stream_owners: weakref.WeakValueDictionary[int, "StepGraphs"] = weakref.WeakValueDictionary()


class _Graph:
    """One captured iteration, with the buffers that it reads and writes."""

    def __init__(self, arrays: transfer.Arrays, device: torch.device) -> None:
        packing = transfer.Packing(arrays)
        self.cuda_graph = torch.cuda.CUDAGraph()
        self._pinned = torch.empty(packing.size, dtype=torch.uint8, device="cpu", pin_memory=True)
        self._on_device = torch.empty(packing.size, dtype=torch.uint8, device=device)
        self._host_views = packing.host_views(self._pinned.numpy())
        self.inputs = packing.device_views(self._on_device)
        self.output: Tensor | None = None

    def replay(self, arrays: transfer.Arrays) -> np.ndarray:
        """Upload the arrays, replay the graph, and return its output.

        The read at the end waits for the upload, so the pinned buffer is then free again.
        """
        assert self.output is not None
        for name, view in self._host_views.items():
            view[...] = arrays[name]
        try:
            self._on_device.copy_(self._pinned, non_blocking=True)
            self.cuda_graph.replay()
            return transfer.download(self.output)
        except BaseException:  # such as Ctrl-C, before the read
            torch.cuda.current_stream().synchronize()
            raise


class StepGraphs:
    """A model's graphs. They share one memory pool, so one replays at a time."""

    def __init__(self, device: torch.device) -> None:
        self.problem: str | None = None  # why graphs were given up
        self.captures = 0
        self._device = device
        self._graphs: dict[tuple, _Graph] = {}
        self._begun: list[torch.cuda.CUDAGraph] = []  # every capture, even one that failed
        self._uses: Counter[tuple] = Counter()
        self._lock = threading.RLock()
        self._capture_stream: torch.cuda.Stream | None = None

    def run(
        self,
        arrays: transfer.Arrays,
        compute: Compute,
        constants: tuple = (),
        pool_bytes: int = 0,
    ) -> np.ndarray:
        """Return the result of `compute`: from the graph for these shapes, or eagerly till then.

        `compute` may depend only on the model, its uploaded arrays and what `constants` stands for.
        `pool_bytes` is enough memory for it and for somewhat larger shapes.
        """
        key = (constants, *((name, array.shape) for name, array in arrays.items()))
        with self._lock, torch.cuda.device(self._device):
            if key in self._graphs:
                return self._graphs[key].replay(arrays)
            expected = self._run_eagerly(arrays, compute)
            if self.problem or not self._count_use(key) or not self._claim_stream():
                return expected
            if self._add_graph(key, arrays, compute, pool_bytes, expected):
                return expected
            # A wrong replay may have written to the cache.
            return self._run_eagerly(arrays, compute)

    def free_memory(self) -> None:
        with self._lock:
            self._drop_graphs()
            self._uses.clear()

    def _run_eagerly(self, arrays: transfer.Arrays, compute: Compute) -> np.ndarray:
        return transfer.download(compute(transfer.upload(arrays, self._device)))

    def _drop_graphs(self) -> None:
        self._graphs.clear()
        with _one_capture_at_a_time:
            while self._begun:
                # A traceback may still hold a graph. If the garbage collector destroyed it after
                # the next capture, it would free the new graph's workspace.
                self._begun.pop().reset()

    def _count_use(self, key: tuple) -> bool:
        """Count an eager run of a shape, and return whether it is time to capture it."""
        if len(self._uses) > _MAX_SHAPES_COUNTED:
            self._uses.clear()
        self._uses[key] += 1
        if self._uses[key] <= _USES_BEFORE_CAPTURE:
            return False
        del self._uses[key]
        return True

    def _claim_stream(self) -> bool:
        """Return whether these graphs have their own stream. torch hands out a few, in turn."""
        with _one_capture_at_a_time:
            for _ in range(_STREAMS_IN_TORCHS_POOL):
                if self._capture_stream is not None:
                    break
                # Other code seldom captures on the streams of high priority.
                stream = torch.cuda.Stream(self._device, priority=-1)
                if _stream_owners.setdefault(stream.cuda_stream, self) is self:
                    self._capture_stream = stream
        return self._capture_stream is not None

    def _add_graph(
        self,
        key: tuple,
        arrays: transfer.Arrays,
        compute: Compute,
        pool_bytes: int,
        expected: np.ndarray,
    ) -> bool:
        """Capture a graph, and return whether it was kept. Its first replay must be exact."""
        if len(self._begun) >= MAX_GRAPHS:
            self._drop_graphs()
        try:
            graph = self._capture(arrays, compute, pool_bytes)
            replayed = graph.replay(arrays)
        except Exception as error:  # the driver's errors are plain RuntimeErrors
            if not is_out_of_memory(error):
                self._give_up(f"a capture failed ({one_line(error)})")
                return False
            # The other graphs stay. If there are none, the failed capture's pool is freed at once.
            self._uses[key] = _USES_BEFORE_CAPTURE - _USES_BEFORE_RETRY
            if not self._graphs:
                self._drop_graphs()
            return False
        if not np.array_equal(replayed, expected):
            self._give_up("a graph's first replay did not match the same step run eagerly")
            return False
        self.captures += 1
        self._graphs[key] = graph
        return True

    def _capture(self, arrays: transfer.Arrays, compute: Compute, pool_bytes: int) -> _Graph:
        graph = _Graph(arrays, self._device)
        pools = (other.cuda_graph.pool() for other in self._graphs.values())
        pool = next(pools, None) or torch.cuda.graph_pool_handle()
        with _one_capture_at_a_time, _no_garbage_collection():
            # A capture can neither use the memory that torch holds idle, nor give it back.
            torch.cuda.empty_cache()
            with torch.cuda.stream(self._capture_stream):
                # cuBLAS takes a workspace for each stream at its first matmul there.
                square = torch.ones(16, 16, dtype=torch.float32, device=self._device)
                with torch.cuda.use_mem_pool(_workspace_pool(self._device)):
                    torch.addmm(square[0], square, square @ square)
                torch.cuda.current_stream().synchronize()
                self._begun.append(graph.cuda_graph)
                with _capturing(graph.cuda_graph, pool):
                    # This block is freed at once, and stays in the pool for larger graphs to use.
                    torch.empty(pool_bytes, dtype=torch.uint8, device=self._device)
                    graph.output = compute(graph.inputs)
        return graph

    def _give_up(self, problem: str) -> None:
        self.problem = problem
        self.free_memory()
        warnings.warn(f"lown is running without CUDA graphs: {problem}", stacklevel=2)


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any, repairs: int = 3) -> Iterator[None]:
    """Capture the block. If another thread breaks the capture, leave torch as it was."""
    # In the default mode, a mere read on any other thread would break the capture.
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    try:
        # Without this, torch would warn of an empty graph if the block lacked memory.
        torch.zeros(1, device="cuda")
        yield
    finally:
        try:
            graph.capture_end()
        except RuntimeError:
            _repair_after_capture(pool, repairs)
            raise


def _repair_after_capture(pool: Any, attempts: int) -> None:
    """Do what an older torch's `capture_end` leaves undone when it raises."""
    # Its allocator would go on treating the capture as open, and `empty_cache` would free nothing.
    end_allocating = getattr(torch._C, "_cuda_endAllocateToPool", None)
    end_allocating = end_allocating or vars(torch._C)["_cuda_endAllocateCurrentStreamToPool"]
    try:
        end_allocating(torch.cuda.current_device(), pool)
    except RuntimeError:  # this torch has recovered by itself
        return
    torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
    # Its random generator would refuse to run until a capture ends well. That can be broken too.
    if attempts:
        empty_graph, own_pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        with suppress(RuntimeError), _capturing(empty_graph, own_pool, attempts - 1):
            pass


@functools.cache
def _workspace_pool(device: torch.device) -> "torch.cuda.MemPool":
    """Return the current device's pool. A block freed there stays mapped, for its own stream."""
    return torch.cuda.MemPool()


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Pause the collector. Destroying another model's graph would break a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
