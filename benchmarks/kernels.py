"""The cases of `python -m lown_kernels.bench` for `make gpu-check`, each stored as it ends.

It leaves out `torch.compile`, whose builds would take more than the stage's time.
"""

import argparse
from pathlib import Path

import torch

from benchmarks.results import store
from lown_kernels.bench.cases import CASES, OPS
from lown_kernels.bench.implementations import COMPILED, IMPLEMENTATIONS
from lown_kernels.bench.timing import time_case


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=OPS, default=OPS)
    parser.add_argument("--json", type=Path, help="add the results to this file")
    args = parser.parse_args()
    names = [name for name in IMPLEMENTATIONS if name != COMPILED]
    results = []
    for case in CASES:
        if case.op in args.ops:
            results.append(time_case(case, torch.device("cuda"), names, rounds=5))
            print(results[-1], flush=True)
            store(args.json, "results", results)


if __name__ == "__main__":
    main()
