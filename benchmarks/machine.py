"""The card, the versions and the commit that a GPU's figures belong to."""

import argparse
import json
import subprocess
from contextlib import suppress
from pathlib import Path

import torch

from benchmarks.results import store
from lown_kernels.bench.machine import describe_machine, installed_versions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="add the results to this file")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this needs a GPU; without one, run `make gpu-dry-run`")
    machine = describe_machine(torch.device("cuda"))
    machine |= installed_versions("transformers", "torchao", "bitsandbytes", "comfy-kitchen")
    with suppress(OSError, subprocess.CalledProcessError):  # a copy of the tree has no history
        command = ["git", "describe", "--always", "--dirty"]
        machine["commit"] = subprocess.check_output(command, text=True).strip()
    print(json.dumps(machine, indent=1))
    store(args.json, "machine", machine)


if __name__ == "__main__":
    main()
