"""Compile the kernels for a GPU that is not here, and print what each build uses as JSON.

Run as a program: a process that interprets Triton cannot compile it. The real launchers run, so
each kernel is specialised exactly as a launch would specialise it.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from lown_kernels.gpu import prediction, selection

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def resources(build):
    if "cubin" not in build.asm:
        return {"bytes": len(build.asm["hsaco"])}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(build.asm["cubin"])
        cubin.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", cubin.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {"bytes": len(build.asm["cubin"]), "registers": int(registers), "spilled": int(stack)}


def select(batch, length, k=2, dtype=torch.float32, order=False, per_row=False):
    tokens, flags = torch.zeros(batch, length, dtype=torch.int64), torch.zeros(batch, length) > 0
    options = [k, 0, 1, 1, 0, -1]
    if per_row:
        options = [tokens[:, 0], *[flags[:, 0]] * 3, tokens[:, 0], tokens[:, 0]]
    outputs = (flags, flags[:, 0], tokens.int()[:, 0], tokens if order else None)
    selection.launch_selection([tokens, tokens, tokens.to(dtype), tokens, flags], options, outputs)


def predict(rows, dtype, confidence=True, temperature=0.0, per_row=False):
    logits, tokens = torch.empty(1, rows, 126349, dtype=dtype), torch.zeros(rows, dtype=torch.int64)
    noise = (tokens.float(), tokens, tokens) if per_row else (temperature, 1, None)
    scores = tokens.float() if confidence else None
    prediction.launch_prediction(logits, torch.tensor([1, 2]), *noise, tokens, scores)


CASES = {
    "select 16": lambda: select(1, 16),
    "select 65 to 128": lambda: [
        select(b, n, k) for b, n, k in [(1, 128, 1), (16, 65, 16), (3, 96, 7)]
    ],
    "select 1024": lambda: select(64, 1024, per_row=True),
    "select 128, bfloat16, sorted": lambda: select(32, 128, dtype=torch.bfloat16, order=True),
    "select 1024, sorted": lambda: select(32, 1024, order=True),
    "select 128, float64": lambda: select(1, 128, dtype=torch.float64),
    "predict 1 to 512 rows": lambda: [predict(rows, torch.bfloat16) for rows in (1, 16, 33, 512)],
    "predict argmax": lambda: predict(32, torch.float32, confidence=False),
    "predict sampled": lambda: predict(32, torch.float16, temperature=1.0),
    "predict sampled by row": lambda: predict(32, torch.float32, per_row=True),
}


def main(target):
    driver = SimpleNamespace(
        get_current_target=lambda: TARGETS[target],
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    builds = {}

    run = triton.JITFunction.run

    def compile_only(kernel, *args, **kwargs):
        build = run(kernel, *args, **kwargs | {"warmup": True})
        builds[build.hash] = build

    triton.JITFunction.run = compile_only
    report = {}
    for name, case in CASES.items():
        builds.clear()
        case()
        report[name] = [{"kernel": build.name, **resources(build)} for build in builds.values()]
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1])
