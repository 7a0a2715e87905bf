import json
import os
import subprocess
import sys

import pytest

KERNELS = {
    "select": ["selection_kernel"],
    "top": ["top_kernel"],
    "predict": ["tile_kernel", "merge_kernel"],
    "filter": ["floor_kernel", "tile_kernel", "merge_kernel"],
    "constrained": ["class_kernel", "path_kernel", "score_kernel"],
    "attend": ["attention_kernel", "attention_merge_kernel"],
    "layer": ["add_rms_norm_kernel", "rotary_kernel", "swiglu_kernel"],
}


SHARED_KIB = {
    "sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99, "gfx942": 64
}  # fmt: skip


def targets(*names):
    """Cold compiles are slow, so `make test` has only the H100's."""
    return [pytest.param(name, marks=[] if name == "sm_90" else pytest.mark.slow) for name in names]


def builds_by_case(target, group, root):
    pytest.importorskip("triton", minversion="3.6", reason="the limits hold from Triton 3.6")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_for", target, group],
        env=environment, cwd=root, capture_output=True, text=True,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout)


@pytest.mark.parametrize("target", targets(*SHARED_KIB))
def test_the_eight_bit_kernels_fit_each_card_and_use_its_integer_cores(target, pytestconfig):
    cases = builds_by_case(target, "eight-bit", pytestconfig.rootpath)
    tiles = ["w8a8_kernel"] * (4 if target == "gfx942" else 6)
    with_tma = ["w8a8_descriptor_kernel"] * {"sm_90": 3, "sm_100": 3, "sm_120": 2}.get(target, 0)
    kernels = [build["kernel"] for build in cases["matmuls"]]
    assert kernels == [*tiles, "w8a8_epilogue_kernel", *with_tma]
    for build in cases["matmuls"]:
        assert build["integer_cores"] == (build["kernel"] != "w8a8_epilogue_kernel")
        assert build.get("descriptors", False) == (build["kernel"] in with_tma)
    for case, builds in cases.items():
        assert len(builds) >= 3
        assert all(build["shared"] <= 1024 * SHARED_KIB[target] for build in builds), case
        if target != "gfx942":
            assert all(build["wide_loads"] or build["descriptors"] for build in builds), case
        if target in ("sm_80", "sm_86", "sm_89", "sm_90"):
            assert [build["spilled"] for build in builds] == [0] * len(builds), case


@pytest.mark.parametrize("target", targets("sm_80", "sm_90", "sm_100", "gfx942"))
def test_every_kernel_compiles_once_and_without_spills(target, pytestconfig):
    for case, builds in builds_by_case(target, "others", pytestconfig.rootpath).items():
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
        if target in ("sm_80", "sm_90") and (assumed := builds[0].get("per_multiprocessor")):
            by_registers = 2**16 // (builds[0]["registers"] * builds[0]["threads"])
            by_memory = 1024 * (SHARED_KIB[target] + 1) // (builds[0]["shared"] + 1024)
            assert assumed == min(by_registers, by_memory)
        if target == "sm_80":  # the same builds serve sm_86 and sm_89, which have 99 KiB
            assert all(build["shared"] <= 99 * 1024 for build in builds), case
        if target == "gfx942":
            assert all(build["shared"] <= 64 * 1024 for build in builds), case
