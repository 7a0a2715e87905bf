"""Everything that needs a GPU, in under 8 minutes and with no download: `make gpu-check`."""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

TIME_LIMIT = 420  # seconds, leaving a minute to build the extension


def stages(rehearse: bool) -> dict[str, list[str]]:
    workers = ["-n", str(min(os.cpu_count() or 1, 8))] if importlib.util.find_spec("xdist") else []
    model = (
        ["--shape", "tiny", "--device", "cpu"]
        if rehearse
        else ["--shape", "8b", "--device", "cuda"]
    )
    return {
        "Environment": ["lown", "info"],
        "GPU tests": [
            "pytest",
            "-q",
            "--tb=short",
            "-m",
            "gpu",
            *workers,
            *["--rehearse-gpu"] * rehearse,
        ],
        "A decode with random weights": ["benchmarks.decode", *model, "--rounds", "1"],
        "Microbenchmarks": [
            *(
                "pytest",
                "-q",
                "benchmarks",
                "-m",
                "target",
                "--benchmark-quiet",
                "--benchmark-max-time=0.2",
            ),
            *["-k", "32"] * rehearse,
        ],
        "Single forwards": ["benchmarks.steps", *model, "--rounds", "3"],
    }


def run(arguments: list[str], seconds: float) -> tuple[str, str]:
    """The outcome and the output. A stage that overruns is ended, with its children."""
    command = [sys.executable, "-u", "-m", *arguments]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    ) as process:
        try:
            output, _ = process.communicate(timeout=max(seconds, 0))
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return "OUT OF TIME", process.communicate()[0]
    return "FAILED" if process.returncode else "passed", output


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rehearse", action="store_true", help="run the same steps on the CPU, at small sizes"
    )
    parser.add_argument("--report", type=Path, default=Path("reports/gpu-check.md"))
    args = parser.parse_args()
    if torch.cuda.is_available() == args.rehearse:
        parser.error("--rehearse is for a machine with no GPU, and without it a GPU is needed")
    title = (
        "Rehearsal on a CPU: no evidence about any GPU"
        if args.rehearse
        else torch.cuda.get_device_name()
    )
    args.report.parent.mkdir(parents=True, exist_ok=True)
    deadline, outcomes = time.monotonic() + TIME_LIMIT, []
    with args.report.open("w") as report:
        print(f"# {title}", file=report)
        for name, arguments in stages(args.rehearse).items():
            started = time.monotonic()
            outcome, output = run(arguments, deadline - started)
            outcomes.append(outcome)
            section = (
                f"\n## {name}: {outcome} in {time.monotonic() - started:.0f} s\n\n```\n{output}```"
            )
            for stream in (report, sys.stdout):
                print(section, file=stream, flush=True)
    print(f"\nThe report is {args.report}")
    return int(set(outcomes) != {"passed"})


if __name__ == "__main__":
    raise SystemExit(main())
