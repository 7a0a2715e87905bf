import json
import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_every_kernel_compiles_once_and_without_spills(target, pytestconfig):
    pytest.importorskip("triton", minversion="3.6", reason="compiling with no GPU needs Triton 3.6")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_for", target],
        env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr[-4000:]
    for case, builds in json.loads(done.stdout).items():
        # One build each, although some cases vary the batch, the length and k.
        expected = ["selection_kernel"] if "select" in case else ["tile_kernel", "merge_kernel"]
        assert [build["kernel"] for build in builds] == expected, case
        assert all(build["bytes"] > 0 for build in builds)
        if target in ("sm_80", "sm_90"):
            assert [build["spilled"] for build in builds] == [0] * len(builds), case
