"""Lays out the benchmark's results as Markdown tables."""

from collections.abc import Sequence
from typing import Any

from lown_kernels.bench.implementations import LOWN


def table(results: Sequence[dict[str, Any]], clock: str) -> str:
    """Return the op's time on `clock`, and each baseline's as a multiple of it."""
    names = dict.fromkeys(name for result in results for name in result[clock])
    baselines = [name for name in names if name != LOWN]
    rows = [["op", "size", f"{LOWN}, us", *baselines], ["---"] * (3 + len(baselines))]
    for result in results:
        times = result[clock]
        ours = times[LOWN]
        ratios = [f"{times[name] / ours:.2f}" if name in times else "-" for name in baselines]
        rows.append([f"`{result['op']}`", result["size"], f"{ours:,.1f}", *ratios])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def report(machine: dict[str, Any], results: Sequence[dict[str, Any]]) -> str:
    """Return all that the command prints for a reader."""
    paragraphs = [
        ", ".join(f"{name}: {value}" for name, value in machine.items()),
        "Each baseline's time is a multiple of lown's, so above 1 lown is faster.",
    ]
    if any(result["host_us"] for result in results):
        paragraphs += ["The GPU's time, from a CUDA graph:", table(results, "device_us")]
        paragraphs += ["The host's time to make the call:", table(results, "host_us")]
    else:
        paragraphs.append("A CPU is both the host and the device, so each call has one time:")
        paragraphs.append(table(results, "device_us"))
    for result in results:
        for name, cause in result["left_out"].items():
            paragraphs.append(f"{name} is left out of {result['op']}, {result['size']}: {cause}")
    return "\n\n".join(paragraphs)
