"""Everything that needs a GPU, with no download, in under nine minutes: `make gpu-check`.

The most wanted figures come first. Each goes to the report, and to the JSON file beside it, as it
is measured. A stage that fails or overruns costs only itself, and the time that one leaves unused
goes to those after it.
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.results import store

# The dry run computes on a CPU, and compiles on few cores.
_REHEARSAL_SLOWDOWN = 20
_GRACE_SECONDS = 3
_MACHINE = "The card and the versions"


@dataclass(frozen=True)
class Stage:
    """One program of the check."""

    name: str
    seconds: int  # its share of the time
    arguments: list[str]  # to Python
    needs: tuple[str, ...] = ()  # packages, beyond lown's own dependencies


def stages(results: Path, rehearse: bool) -> list[Stage]:
    """Return the stages in their order. Their shares add up to 525 seconds."""
    stored = f"--json={results}"
    timed = ["--shape=8b", "--device=cuda", "--rounds=2", stored]
    # The dry run can compute values only at a small size, and few tests in a short time.
    checked = [f"--shape={'tiny' if rehearse else '8b'}", "--device=cuda", stored]
    few_rows = ["--rows", "40"] if rehearse else []
    few_tests = ["tests/gpu/test_ops.py"] if rehearse else []
    workers = ["-n", str(min(os.cpu_count() or 1, 12))] if importlib.util.find_spec("xdist") else []
    tests = ["-m", "pytest", "-q", "--tb=short", "-p", "no:benchmark", "-m", "gpu", *workers]
    hosts = ["--device=cuda", "--no-compile", stored, *(["--only=greedy"] if rehearse else [])]
    few_ops = ["--op", "select_top"] if rehearse else []

    def benchmark(name: str, *arguments: str) -> list[str]:
        return ["-m", f"benchmarks.{name}", *arguments]

    return [
        Stage(_MACHINE, 15, benchmark("machine", stored)),
        Stage("The build", 30, ["setup.py", "-q", "build_ext", "--inplace"], ("pybind11",)),
        Stage("A first call, and a decode at each precision", 130, benchmark("decode", *timed)),
        Stage("Logits, and tokens with and without graphs", 35, benchmark("agreement", *checked)),
        Stage("Single iterations", 75, benchmark("steps", *timed)),
        Stage("GPU tests", 120, [*tests, *few_tests], ("pytest",)),
        Stage("The int8 matmuls", 25, benchmark("matmuls", *checked, *few_rows)),
        Stage("The tower, and a batch of mixed lengths", 35, benchmark("mixed", *timed)),
        Stage("Without each fast path", 20, benchmark("steps", *timed, "--without-each")),
        Stage("Each op of the kernels", 20, ["-m", "lown_kernels.bench", "--quick", *few_ops]),
        Stage("Pruning", 10, benchmark("pruning", *timed)),
        Stage("The hosts' steps", 10, benchmark("hosts", *hosts)),
    ]


def run(stage: Stage, seconds: float, report: Path) -> str:
    """Run a stage with its output going straight to the report, and return its outcome."""
    if missing := [name for name in stage.needs if not importlib.util.find_spec(name)]:
        return f"left out, since it needs {' and '.join(missing)}"
    with (
        report.open("a") as output,
        subprocess.Popen(
            [sys.executable, "-u", *stage.arguments],
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as process,
    ):
        try:
            return "FAILED" if process.wait(seconds - _GRACE_SECONDS) else "passed"
        except subprocess.TimeoutExpired:
            # Interrupted, pytest still prints its failures, and a benchmark shows where it was.
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
            return "OUT OF TIME"
        finally:
            with suppress(ProcessLookupError):  # its children too, which would hold the GPU
                os.killpg(process.pid, signal.SIGKILL)


def run_stages(all_stages: list[Stage], report: Path, slowdown: float = 1) -> dict[str, str]:
    def write(text: str) -> None:
        with report.open("a") as file:
            file.write(text)

    outcomes = {}
    deadline = time.monotonic()
    for stage in all_stages:
        started = time.monotonic()
        deadline += slowdown * stage.seconds
        write(f"\n## {stage.name}\n\n```\n")
        outcomes[stage.name] = run(stage, deadline - started, report)
        ending = f"{stage.name}: {outcomes[stage.name]}, after {time.monotonic() - started:.0f} s"
        write(f"\n```\n\n{ending}\n")
        print(ending, flush=True)
        store(report.with_suffix(".json"), "stages", outcomes)
        if outcomes.get(_MACHINE) == "FAILED":  # there is no GPU
            break
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("reports/gpu-check.md"))
    parser.add_argument("--only", nargs="+", metavar="WORD", help="stages with one in their names")
    parser.add_argument("--rehearse", action="store_true", help="on the dry run")
    args = parser.parse_args()
    results = args.report.with_suffix(".json")
    if results == args.report:
        parser.error("--report must not end in .json, which is the name of its figures")
    chosen = stages(results, args.rehearse)
    slowdown = _REHEARSAL_SLOWDOWN if args.rehearse else 1
    if args.only:
        all_seconds = sum(stage.seconds for stage in chosen)
        wanted = [s for s in chosen[2:] if any(w.lower() in s.name.lower() for w in args.only)]
        if not wanted:
            parser.error(f"the stages are: {'; '.join(stage.name for stage in chosen[2:])}")
        chosen = [*chosen[:2], *wanted]
        slowdown *= all_seconds / sum(stage.seconds for stage in chosen)

    args.report.parent.mkdir(parents=True, exist_ok=True)
    args.report.write_text("# A rehearsal on the dry run\n" if args.rehearse else "# GPU check\n")
    results.unlink(missing_ok=True)
    outcomes = run_stages(chosen, args.report, slowdown)
    if outcomes[_MACHINE] == "FAILED":
        print(args.report.read_text())
    print(f"\nThe report is {args.report}, and its figures are in {results}")
    return int(set(outcomes.values()) != {"passed"})


if __name__ == "__main__":
    raise SystemExit(main())
