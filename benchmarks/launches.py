"""What an iteration asks of the GPU, counted on the dry run at LLaDA-V's shape.

`make dry-run-counts` runs it. No value is computed, and nothing here is a GPU's speed.
"""

import time
from typing import Any

import dry_cuda
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lown
from benchmarks.random_models import random_model, typical_request, variant
from benchmarks.scripted import (
    KINDS,
    no_values_on_the_dry_run,
    repeated_iteration,
)
from lown.evaluation.table import markdown_table

# Products and attention are not counted, and the others move nothing.
_UNCOUNTED = ("mm", "matmul", "linear", "attention", "attend", "empty", "view", "detach")
# These read only as much as they write.
_GATHERS = ("embedding", "index_select", "take", "rotate_and_store")


def bytes_of(*trees: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor))


class MovedBytes(TorchDispatchMode):
    """Adds up the inputs and outputs of every op but the matmuls and attention."""

    total = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if any(word in op.name() for word in _GATHERS):
            self.total += 2 * bytes_of(result)
        elif not op.is_view and not any(word in op.name() for word in _UNCOUNTED):
            self.total += bytes_of(args, result)
        return result


def gigabytes_moved(model: lown.Model, request: lown.Request) -> float:
    with repeated_iteration(variant(model), request, "FULL") as step, MovedBytes() as moved:
        moved.total = 0
        step()
    return moved.total / 1e9


def count(model: lown.Model, request: lown.Request, kind: str, batch: int) -> dict[str, float]:
    """Launches, those between two layers' first kernels, synchronisations and host time."""
    with repeated_iteration(model, request, kind, batch) as step:
        with dry_cuda.log() as events:
            step()
        times = []
        for _ in range(25):
            started = time.perf_counter()
            step()
            times.append(time.perf_counter() - started)
    launches = events.launches
    layer_starts = [i for i, event in enumerate(launches) if "rotary_kernel" in event.name]
    return {
        "launches": len(launches),
        "a layer": layer_starts[1] - layer_starts[0] if layer_starts else 0,
        "syncs": len(events.syncs),
        "ms": 1000 * min(times),
    }


def report(model: lown.Model, request: lown.Request) -> None:
    header = ["iteration", "launches a layer", "launches", "with graphs", "syncs", "host ms"]
    cells = [[*header, "with graphs", "share"]]
    for batch in (1, 8):
        for kind in KINDS:
            eager = count(variant(model, ("cuda_graphs",)), request, kind, batch)
            replayed = count(variant(model), request, kind, batch)
            counts = (eager["a layer"], eager["launches"], replayed["launches"], replayed["syncs"])
            times = (eager["ms"], replayed["ms"], replayed["ms"] / eager["ms"])
            cells.append([f"{batch} x {kind}", *map(str, counts), *(f"{t:.2f}" for t in times)])
    print(markdown_table(cells))


def precision_row(model: lown.Model, request: lown.Request) -> list[str]:
    full, short = (count(variant(model), request, kind, 1) for kind in ("FULL", "TEXT-ONLY"))
    counts = (full["a layer"], full["launches"], short["launches"])
    return [model.quantize or "dense", *map(str, counts), f"{gigabytes_moved(model, request):.1f}"]


def main() -> None:
    request = typical_request("8b")
    cells = [["precision", "launches a layer", "in FULL", "in TEXT-ONLY", "GB moved by other ops"]]
    for quantize in (None, "w8a8", "fp8"):
        with no_values_on_the_dry_run(torch.bfloat16, quantize):
            cells.append(precision_row(random_model("8b", "cuda", quantize=quantize), request))
    print(markdown_table(cells), end="\n\n", flush=True)
    with no_values_on_the_dry_run(torch.bfloat16):
        report(random_model("8b", "cuda"), request)


if __name__ == "__main__":
    main()
