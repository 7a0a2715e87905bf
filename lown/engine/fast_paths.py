"""Choosing whether a model uses CUDA graphs, and saying which fast paths are in use, and why."""

import torch

from lown.engine.graphs import StepGraphs
from lown.layers.fused import KERNEL_NAMES, LayerKernels

IN_USE = "in use"


def graphs_problem(device: torch.device, kernels: LayerKernels) -> str | None:
    """Return why graphs cannot run, or `None` if they can."""
    if device.type != "cuda":
        return f"the device is {device.type}"
    if kernels.attend is None:
        return f"they need the attend kernel, and {kernels.problems.get('attend') or 'it is off'}"
    return None


def describe(
    device: torch.device, kernels: LayerKernels, graphs: StepGraphs | None
) -> dict[str, str]:
    """Return "in use", or "off: " and the reason, for each fused kernel and for graphs."""
    problems = dict.fromkeys(KERNEL_NAMES) | dict(kernels.problems)
    if graphs is None:
        problems["cuda_graphs"] = graphs_problem(device, kernels) or "cuda_graphs is false"
    else:
        problems["cuda_graphs"] = graphs.problem
    return {name: f"off: {problem}" if problem else IN_USE for name, problem in problems.items()}
