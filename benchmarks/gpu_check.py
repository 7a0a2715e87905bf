"""Everything that needs a GPU, with no download: `make gpu-check`.

It writes a report to read, and beside it the same figures as JSON.
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

import torch

from benchmarks.measuring import store


def stages(results: Path) -> dict[str, tuple[int, list[str]]]:
    """Each has a limit of its own, in seconds, so that one that hangs costs only itself."""
    workers = ["-n", str(min(os.cpu_count() or 1, 12))] if importlib.util.find_spec("xdist") else []
    stored = [f"--json={results}"]
    model = ["--shape", "8b", "--device", "cuda", *stored]
    tests = ["pytest", "-q", "--tb=short", "-p", "no:benchmark", "-m", "gpu", *workers]
    ops = ["pytest", "-q", "benchmarks", "-m", "target", "--benchmark-quiet", *stored]
    return {
        "Single iterations": (150, ["benchmarks.steps", *model]),
        "Environment": (30, ["lown", "info"]),
        "GPU tests": (150, tests),
        "A decode with random weights": (70, ["benchmarks.decode", *model]),
        "Pruning": (40, ["benchmarks.pruning", *model]),
        "The layer kernels": (80, ["benchmarks.layer_kernels", *stored]),
        "The two ops": (80, [*ops, "--benchmark-max-time=0.1"]),
    }


def run(arguments: list[str], seconds: float) -> tuple[str, str]:
    """The outcome and the output. A stage that overruns is ended, with its children."""
    command = [sys.executable, "-u", "-m", *arguments]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    ) as process:
        try:
            output, _ = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return "OUT OF TIME", process.communicate()[0]
    return "FAILED" if process.returncode else "passed", output


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("reports/gpu-check.md"))
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU; without one, run `make gpu-dry-run`")
    gpu = torch.cuda.get_device_name()
    results = args.report.with_suffix(".json")
    args.report.parent.mkdir(parents=True, exist_ok=True)
    results.unlink(missing_ok=True)
    versions = {name: metadata.version(name) for name in ("torch", "triton")}
    store(results, "machine", {"gpu": gpu, "cuda": torch.version.cuda, **versions})

    outcomes = {}
    with args.report.open("w") as report:
        print(f"# {gpu}", file=report)
        for name, (limit, arguments) in stages(results).items():
            started = time.monotonic()
            outcomes[name], output = run(arguments, limit)
            heading = f"## {name}: {outcomes[name]} in {time.monotonic() - started:.0f} s"
            for stream in (report, sys.stdout):
                print(f"\n{heading}\n\n```\n{output}```", file=stream, flush=True)
    store(results, "stages", outcomes)
    print(f"\nThe report is {args.report}, and its figures are in {results}")
    return int(set(outcomes.values()) != {"passed"})


if __name__ == "__main__":
    raise SystemExit(main())
