"""Check and time each op of lown_kernels beside its baselines, on the GPU if there is one."""

import argparse
import json
import sys
from collections.abc import Sequence

import torch

from lown_kernels.bench.cases import CASES, OPS, QUICK_CASES
from lown_kernels.bench.implementations import COMPILED, IMPLEMENTATIONS, WrongResult
from lown_kernels.bench.machine import describe_machine
from lown_kernels.bench.tables import report
from lown_kernels.bench.timing import time_case


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m lown_kernels.bench", description=__doc__)
    parser.add_argument(
        "--quick",
        action="store_true",
        help="time one size of each op, and leave out torch.compile, which is slow to start",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")
    parser.add_argument("--op", action="append", choices=OPS, help="time only this op; repeatable")
    parser.add_argument("--device", choices=["cuda", "cpu"], help="default: cuda, if there is one")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser()
    args = parser.parse_args(arguments)
    has_gpu = torch.cuda.is_available()
    if args.device == "cuda" and not has_gpu:
        parser.error("--device cuda needs a GPU, and torch finds none")
    device = torch.device(args.device or ("cuda" if has_gpu else "cpu"))
    names = [name for name in IMPLEMENTATIONS if not (args.quick and name == COMPILED)]

    results = []
    for case in QUICK_CASES if args.quick else CASES:
        if args.op and case.op not in args.op:
            continue
        print(f"Timing {case.op}, {case.size}", file=sys.stderr, flush=True)
        try:
            results.append(time_case(case, device, names, rounds=5 if args.quick else 15))
        except WrongResult as error:
            print(f"error: {case.op}, {case.size}: {error}", file=sys.stderr)
            return 1

    machine = describe_machine(device)
    if args.json:
        print(json.dumps({"machine": machine, "results": results}, indent=1))
    else:
        print(report(machine, results))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
