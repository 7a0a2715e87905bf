"""`make gpu-check` must not waste a run on a GPU."""

import importlib
import json
import sys

import pytest

from benchmarks.gpu_check import Stage, run_stages, stages


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_first_stage_runs_to_its_end_on_a_cpu(tmp_path, monkeypatch):
    """The benchmarks reach into the engine, so a change there must not leave them behind."""
    for stage in stages(tmp_path, False):
        if stage.arguments[1].startswith("benchmarks."):
            importlib.import_module(stage.arguments[1])
    results = tmp_path / "results.json"
    monkeypatch.setattr(sys, "argv", ["decode", "--shape=tiny", "--rounds=1", f"--json={results}"])
    importlib.import_module("benchmarks.decode").main()
    assert json.loads(results.read_text())["decode_seconds"]["plain PyTorch"] > 0


def test_a_stage_that_fails_hangs_or_lacks_a_package_costs_only_itself(tmp_path):
    report = tmp_path / "report.md"
    outcomes = run_stages(
        [
            Stage("hangs", 5, ["-c", "import time; print('a first figure'); time.sleep(600)"]),
            Stage("fails", 60, ["-c", "1 / 0"]),
            Stage("lacks", 0, ["-c", "pass"], ("no_such_package",)),
            Stage("has no time of its own", 0, ["-c", "print('a last figure')"]),
        ],
        report,
    )
    lacking = "left out, since it needs no_such_package"
    assert list(outcomes.values()) == ["OUT OF TIME", "FAILED", lacking, "passed"]
    assert json.loads(report.with_suffix(".json").read_text())["stages"] == outcomes
    for words in ("a first figure", "ZeroDivisionError", "a last figure"):
        assert words in report.read_text()
