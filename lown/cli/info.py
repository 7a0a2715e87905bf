"""Show versions, the device, and which backend runs each op, by trying each."""

import argparse
import json
import platform
from collections.abc import Callable
from importlib import metadata

import torch

import lown
from lown.cli.terminal import printable
from lown.devices import choose_device
from lown_kernels import BACKENDS, KVViews, certify_and_select, default_backend, extension, predict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="default: a GPU if there is one")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _try_predict(backend: str, device: torch.device) -> bool:
    logits = torch.tensor([[0.0, 3.0, 2.0]], device=device)
    return predict(logits, banned=[1], backend=backend)[0].tolist() == [2]


def _try_selection(backend: str, device: torch.device) -> bool:
    anchor, masks = (
        torch.tensor([[1, 2, 3]], device=device),
        torch.zeros(1, 3, dtype=torch.long, device=device),
    )
    decision = certify_and_select(
        anchor.clamp(min=2), anchor, anchor.float(), masks, masks == 0, 1, backend=backend
    )
    return decision.unmask.tolist() == [[False, True, True]]


def _try_views(_: str, device: torch.device) -> bool:
    views = KVViews(1, 1, 2, 4, dtype=torch.float32, device=device)
    return views.view(views.allocate(3, 1), "text", 0)[0].shape == (1, 1, 2)


def _status(
    attempt: Callable[[str, torch.device], bool], backend: str, device: torch.device
) -> str:
    try:
        return "works" if attempt(backend, device) else "gave a wrong result"
    except Exception as error:  # any failure is what this command is here to show
        return " ".join(str(error).split())


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def run(args: argparse.Namespace) -> int:
    device, cpu = choose_device(args.device), torch.device("cpu")
    in_use = default_backend(device)
    reason = f"the default on {device.type}"
    if in_use == "reference":
        reason = f"no faster backend runs on {device.type} here"
    versions = {"lown": lown.__version__, "python": platform.python_version()}
    versions |= {
        name: _version(name) for name in ("torch", "triton", "transformers", "av", "lmms-eval")
    }
    ops = {
        name: {b: _status(attempt, b, cpu if b == "cpp" else device) for b in BACKENDS}
        for name, attempt in (("predict", _try_predict), ("certify_and_select", _try_selection))
    }
    views = _status(_try_views, "cpp", device)
    hardware = (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{torch.get_num_threads()} threads"
    )
    if args.json:
        about = {
            "device": str(device),
            "hardware": hardware,
            "instruction_set": extension.instruction_set,
        }
        print(
            json.dumps(
                {
                    "versions": versions,
                    **about,
                    "backend": in_use,
                    "reason": reason,
                    "ops": ops,
                    "kv_views": views,
                }
            )
        )
    else:
        lines = [
            ", ".join(f"{name} {version}" for name, version in versions.items()),
            f"device: {device} ({hardware})",
        ]
        for name, statuses in ops.items():
            lines += [
                f"{name}: {in_use}, {reason}",
                *(f"  {b}: {status}" for b, status in statuses.items()),
            ]
        lines += [
            f"KVViews: {views}",
            f"C++ instruction set: {extension.instruction_set or 'none'}",
        ]
        print(printable("\n".join(lines)))
    return 0 if all(statuses[in_use] == "works" for statuses in ops.values()) else 1
