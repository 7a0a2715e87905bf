import json
import os
import subprocess
import sys

import pytest

KERNELS = {
    "select": ["selection_kernel"],
    "top": ["top_kernel"],
    "predict": ["tile_kernel", "merge_kernel"],
    "attend": ["attention_kernel", "attention_merge_kernel"],
    "layer": ["add_rms_norm_kernel", "rotary_kernel", "swiglu_kernel"],
}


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
        expected = KERNELS[case.split()[0]][: 1 if "unsplit" in case else None]
        assert [build["kernel"] for build in builds] == expected, case
        assert all(build["bytes"] > 0 for build in builds)
        if target in ("sm_80", "sm_90"):
            assert [build["spilled"] for build in builds] == [0] * len(builds), case
        if target != "gfx942" and "wide" in case:
            assert all(b["wide_loads"] for b in builds if b["kernel"] != "merge_kernel"), case
        if target != "gfx942" and "attend" in case:
            assert builds[0]["tensor_cores"] == ("float16" in case), case
        if target == "sm_80":  # the same builds serve sm_86 and sm_89, which have 99 KiB
            assert all(build["shared"] <= 99 * 1024 for build in builds), case
        if target == "gfx942":
            assert all(build["shared"] <= 64 * 1024 for build in builds), case
