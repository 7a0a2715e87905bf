"""The host's time for a call of an op, beside another checkout's. `python -m benchmarks.calls DIR`

DIR holds the other checkout, with its extension built. On a CPU this is the whole time of the C++
ops. Under tests/dry_run/run it is the time to make Triton's launches, which are not computed.
"""

import argparse
import importlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from lown_kernels import certify_and_select, predict, select_top

_ROUNDS = 41


def make_calls() -> dict[str, Callable[[], object]]:
    """Return calls that every release accepts."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    logits = torch.randn(32, 126349).to(device, torch.bfloat16)
    banned = [126080, 126081, 126336, 126346, 126347]
    calls: dict[str, Callable[[], object]] = {
        "predict": partial(predict, logits, banned=torch.tensor(banned, device=device)),
        "predict, with a list of bans": partial(predict, logits, banned=banned),
    }
    for batch in (1, 32):
        tokens = torch.randint(1, 999, (batch, 128)).to(device)
        confidence = torch.rand(batch, 128).to(device)
        step = (tokens, tokens.clone(), confidence, tokens * 0, tokens > 300, 2)
        calls[f"certify_and_select, {batch} x 128"] = partial(certify_and_select, *step)
        calls[f"select_top, {batch} x 128"] = partial(select_top, confidence, tokens > 300, 2)
    return calls


def serve_turns() -> None:
    """For each name on standard input, print the seconds of one such call."""
    torch.set_num_threads(1)
    calls = make_calls()
    if "DRY_CUDA_BUILD" in os.environ:
        # The dry run's own record of a launch takes longer than the launch, and a GPU has none.
        importlib.import_module("triton")  # which makes the dry run install its hooks
        sys.modules["dry_cuda.triton_launches"]._submit = lambda *_: None
    for line in sys.stdin:
        call = calls[line.strip()]
        call()
        started = time.thread_time()  # which other processes on the core do not add to
        for _ in range(20):
            call()
        print((time.thread_time() - started) / 20, flush=True)


def start_worker(checkout: Path) -> subprocess.Popen:
    search_path = os.pathsep.join([str(checkout), os.environ.get("PYTHONPATH", "")])
    return subprocess.Popen(
        [sys.executable, __file__, "--worker", str(checkout)],
        env=os.environ | {"PYTHONPATH": search_path},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def take_turn(worker: subprocess.Popen, name: str) -> float:
    print(name, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, metavar="DIR")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        serve_turns()
        return
    if not (args.other / "lown_kernels").is_dir():
        parser.error(f"{args.other} is not a checkout of lown")
    with start_worker(Path(__file__).parents[1]) as ours, start_worker(args.other) as theirs:
        for name in make_calls():
            turns = [(take_turn(ours, name), take_turn(theirs, name)) for _ in range(_ROUNDS)]
            microseconds = 1e6 * statistics.median(own for own, _ in turns)
            ratio = statistics.median(own / other for own, other in turns)
            print(f"{name}: {microseconds:.1f} us, {ratio:.2f} of the other's time", flush=True)


if __name__ == "__main__":
    main()
