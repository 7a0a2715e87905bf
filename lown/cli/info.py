"""Show versions and which kernels run, by trying each; and check and size a model."""

import argparse
import json
import platform
from collections.abc import Callable
from dataclasses import replace
from importlib import metadata
from typing import Any

import numpy as np
import torch

import lown
from lown.cli.arguments import add_load_arguments, load_options
from lown.cli.checkpoint import checkpoint_as_text, checkpoint_report
from lown.cli.memory import memory_as_text, memory_report
from lown.cli.terminal import printable
from lown.devices import choose_device, choose_dtype
from lown.engine import fast_paths
from lown.engine.graphs import StepGraphs
from lown.errors import one_line
from lown.layers.attention import UNCACHED_FORWARDS, TunedAttention
from lown.layers.fused import checked_kernels
from lown.layers.precisions import device_problem
from lown.layers.trials import LayerSizes
from lown.models.llada_v import RELEASED_TOWER
from lown.models.loading import open_model
from lown.models.options import LOAD_OPTIONS, LoadOptions
from lown.models.warm_up import tune_attention_of
from lown_kernels import (
    BACKENDS,
    KVViews,
    certify_and_select,
    cpu_paths,
    default_backend,
    predict,
    tune_w8a8,
    w8a8_choices,
)

_LLADA_V_SIZES = LayerSizes(
    num_heads=32, num_kv_heads=32, head_dim=128, intermediate_size=12288, vocab_size=126349
)
_LLADA_V_LAYERS = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="default: a GPU if there is one")
    parser.add_argument("--json", action="store_true", help="print JSON")
    group = parser.add_argument_group("model")
    group.add_argument(
        "--model", help="a hub id, a folder, or demo: check it and size it, reading no weight"
    )
    group.add_argument("--dtype", help="for the quantised rows (default: as loading chooses)")
    names = [name for name, option in LOAD_OPTIONS.items() if option.role == "checkpoint"]
    add_load_arguments(group, names)


def _try_predict(backend: str, device: torch.device) -> bool:
    logits = torch.tensor([[0.0, 3.0, 2.0]], device=device)
    return predict(logits, banned=[1], backend=backend)[0].tolist() == [2]


def _try_selection(backend: str, device: torch.device) -> bool:
    anchor = torch.tensor([[1, 2, 3]], device=device)
    masks = torch.zeros_like(anchor)
    decision = certify_and_select(
        anchor.clamp(min=2), anchor, anchor.float(), masks, masks == 0, 1, backend=backend
    )
    return decision.unmask.tolist() == [[False, True, True]]


def _try_views(_: str, device: torch.device) -> bool:
    views = KVViews(1, 1, 2, 4, dtype=torch.float32, device=device)
    return views.view(views.allocate(3, 1), "text", 0)[0].shape == (1, 1, 2)


def _try_fast_paths(backend: str, device: torch.device) -> dict[str, str]:
    """Return each fast path's status, from loading's checks at LLaDA-V's sizes and one graph."""
    dtype = choose_dtype(None, device, torch.float16)
    kernels = checked_kernels(backend, device, dtype, _LLADA_V_SIZES)
    graphs = None
    if fast_paths.graphs_problem(device, kernels) is None:
        graphs = StepGraphs(device)
        arrays = {"logits": np.eye(4, dtype=np.float32)}
        while not graphs.captures and graphs.problem is None:
            graphs.run(arrays, lambda uploaded: predict(uploaded["logits"], backend=backend)[0])
    return fast_paths.describe(device, kernels, graphs)


def _try_w8a8(backend: str, device: torch.device) -> dict[str, Any]:
    """Return how int8 matmuls run here and, on a GPU, their speed-up by number of rows."""
    if problem := device_problem("w8a8", device):
        return {"status": f"off: it {problem}", "speedups": {}}
    if device.type == "cpu":
        if cpu_paths()["w8a8_matmul"] == "int8":
            return {"status": "int8 matmuls, through VNNI", "speedups": {}}
        return {
            "status": "float32 matmuls, for want of VNNI: it saves only memory",
            "speedups": {},
        }
    sizes = replace(_LLADA_V_SIZES, recipe="w8a8")
    if problem := checked_kernels(backend, device, torch.float16, sizes).problems["w8a8_matmul"]:
        return {"status": f"off: {problem}", "speedups": {}}
    speedups = tune_w8a8(sizes.matrix_shapes, device, torch.float16)
    return {"status": "int8 matmuls, on the integer tensor cores", "speedups": speedups}


def _tuned(
    backend: str, device: torch.device, speedups: dict[int, float]
) -> dict[str, dict[int, dict[str, Any]]]:
    """Return what the tuner chooses at LLaDA-V's sizes, for each op by number of rows."""
    sizes = _LLADA_V_SIZES
    language = TunedAttention(_LLADA_V_LAYERS, sizes.num_heads, sizes.num_kv_heads, sizes.head_dim)
    tower = RELEASED_TOWER.untuned_attention()
    for attention in (language, tower):
        tune_attention_of(attention, backend, device, torch.float16)
    choices = {
        "attention, with no cache": language.choices[UNCACHED_FORWARDS],
        "attention, to fill a cache": language.choices[1],
        "attention, in the tower": tower.choices[1],
    }
    for shape in sizes.matrix_shapes if speedups else ():
        choices[f"w8a8_matmul, {shape[0]}x{shape[1]}"] = w8a8_choices(shape, device, torch.float16)
    return {
        op: {rows: choice._asdict() for rows, choice in by_rows.items()}
        for op, by_rows in choices.items()
        if by_rows
    }


def _choice_as_text(name: str, runner_up: str | None, speedup: float | None) -> str:
    if runner_up is None:
        return f"{name}, since nothing else works"
    return f"{name}, {speedup:.2f} times the speed of {runner_up}"


def _status(
    attempt: Callable[[str, torch.device], bool], backend: str, device: torch.device
) -> str:
    try:
        return "works" if attempt(backend, device) else "gave a wrong result"
    except Exception as error:  # any failure is what this command is here to show
        return one_line(error, None)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _report(device: torch.device) -> dict[str, Any]:
    backend = default_backend(device)
    reason = f"the default on {device.type}"
    if backend == "reference":
        reason = f"no faster backend runs on {device.type} here"
    versions = {"lown": lown.__version__, "python": platform.python_version()}
    for package in (
        "torch",
        "triton",
        "transformers",
        "av",
        "lmms-eval",
        "torchao",
        "bitsandbytes",
    ):
        versions[package] = _version(package)
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        hardware = f"{torch.get_num_threads()} threads"
    ops = {}
    for op, attempt in (("predict", _try_predict), ("certify_and_select", _try_selection)):
        ops[op] = {
            each: _status(attempt, each, torch.device("cpu") if each == "cpp" else device)
            for each in BACKENDS
        }
    w8a8 = _try_w8a8(backend, device)
    return {
        "versions": versions,
        "device": str(device),
        "hardware": hardware,
        "instruction_set": cpu_paths()["predict"],
        "backend": backend,
        "reason": reason,
        "ops": ops,
        "kv_views": _status(_try_views, "cpp", device),
        "fast_paths": _try_fast_paths(backend, device),
        "w8a8": w8a8,
        "tuned": _tuned(backend, device, w8a8["speedups"]),
    }


def _as_text(report: dict[str, Any]) -> str:
    lines = [
        ", ".join(f"{name} {version}" for name, version in report["versions"].items()),
        f"device: {report['device']} ({report['hardware']})",
    ]
    for op, statuses in report["ops"].items():
        lines.append(f"{op}: {report['backend']}, {report['reason']}")
        lines += [f"  {backend}: {status}" for backend, status in statuses.items()]
    lines.append("GPU fast paths:")
    lines += [f"  {name}: {status}" for name, status in report["fast_paths"].items()]
    lines.append(f"w8a8: {report['w8a8']['status']}")
    for rows, speedup in report["w8a8"]["speedups"].items():
        lines.append(f"  {rows} rows at LLaDA-V's widths: {speedup:.2f} times the speed of float16")
    for op, by_rows in report["tuned"].items():
        lines.append(f"chosen for {op}:")
        lines += [f"  {rows} rows: {_choice_as_text(**choice)}" for rows, choice in by_rows.items()]
    lines.append(f"KVViews: {report['kv_views']}")
    lines.append(f"C++ instruction set: {report['instruction_set'] or 'none'}")
    if "model" in report:
        model = report["model"]
        lines += ["", checkpoint_as_text(model), "", memory_as_text(model, report["device"])]
    return "\n".join(lines)


def run(args: argparse.Namespace) -> int:
    device = choose_device(args.device)
    options = load_options(args)
    options.pop("device", None)
    given = list(options)
    if args.model is None and given:
        raise ValueError(f"--{given[0].replace('_', '-')} applies only with --model")
    # First, so that a wrong name does not wait for the kernels, whose trials also take memory.
    model = {}
    if args.model is not None:
        choose_dtype(args.dtype, device, torch.float32)  # a typo should not wait for the hub
        blank = open_model(args.model, LoadOptions(**options))
        verdict = checkpoint_report(args.model, blank)
        model = {"model": verdict | memory_report(blank, device, args.dtype)}
    report = _report(device) | model
    print(json.dumps(report) if args.json else printable(_as_text(report)))
    works = all(statuses[report["backend"]] == "works" for statuses in report["ops"].values())
    return 0 if works else 1
