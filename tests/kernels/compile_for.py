"""Compile the kernels for a GPU that is not here, and print what each build uses as JSON.

Run as a program: a process that interprets Triton cannot compile it. The real launchers run, so
each kernel is specialised exactly as a launch would specialise it.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from lown_kernels import Automaton, AutomatonBatch, gpu
from lown_kernels.gpu import attention, launching, prediction, selection, w8a8
from lown_kernels.rules import ConfidenceRule

FACTOR = ConfidenceRule(1.0, 0.0)
EVERY_PREDICT_OPTION = {
    "top_k": torch.ones(32, dtype=torch.int64),
    "top_p": torch.ones(32),
    "tempered": True,
    "argmax": torch.ones(32, dtype=torch.int64),
}
TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_86": GPUTarget("cuda", 86, 32),
    "sm_89": GPUTarget("cuda", 89, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "sm_120": GPUTarget("cuda", 120, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def resources(build):
    if "cubin" not in build.asm:
        return {
            "bytes": len(build.asm["hsaco"]),
            "shared": build.metadata.shared,
            "integer_cores": bool(re.search(r"v_mfma_i32\w+i8", build.asm["amdgcn"])),
        }
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(build.asm["cubin"])
        cubin.flush()
        tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
        usage = subprocess.check_output([tool, "-res-usage", cubin.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {
        "bytes": len(build.asm["cubin"]),
        "registers": int(registers),
        "threads": 32 * build.metadata.num_warps,
        "spilled": int(stack),
        "shared": build.metadata.shared,
        "tensor_cores": bool(re.search(r"mma\.sync|wgmma\.mma|tcgen05\.mma", build.asm["ptx"])),
        "integer_cores": bool(re.search(r"mma\S*(\.s8\.s8|kind::i8)", build.asm["ptx"])),
        "descriptors": "cp.async.bulk.tensor" in build.asm["ptx"],
        "wide_loads": bool(re.search(r"ld\.global\S*\.v4|cp\.async\.cg", build.asm["ptx"])),
    }


def select(batch, length, k=2, dtype=torch.float32, order=False, per_row=False, accept=None):
    tokens, flags = torch.zeros(batch, length, dtype=torch.int64), torch.zeros(batch, length) > 0
    options = [k, 0, 1, 1, 0, -1, 0]
    if per_row:
        options = [tokens[:, 0], *[flags[:, 0]] * 3, tokens[:, 0], tokens[:, 0], flags[:, 0]]
    outputs = (flags, flags[:, 0], tokens.int()[:, 0], tokens if order else None)
    tensors = [tokens, tokens, tokens.to(dtype), tokens, flags]
    selection.launch_selection(tensors, options, outputs, accept, accept)


def top(batch, length, k, rule=None, bound=None):
    confidence = torch.zeros(batch, length)
    gpu.launch_top(confidence, confidence > 0, k, confidence > 0, rule, bound=bound)


def predict(
    rows, dtype, confidence=True, temperature=0.0, per_row=False, stride=126349, score=0, **options
):
    logits = torch.empty(1, rows, stride, dtype=dtype)[..., :126349]
    tokens = torch.zeros(rows, dtype=torch.int64)
    noise = (tokens.float(), tokens, tokens) if per_row else (temperature, 1, None)
    scores = tokens.float() if confidence else None
    banned = torch.tensor([1, 2])
    prediction.launch_prediction(logits, banned, *noise, tokens, scores, score, **options)


def constrained(rows, batch, dtype, is_sampled=False):
    logits, cells = torch.empty(rows, 126464, dtype=dtype)[:, :126349], torch.arange(rows)
    edges = torch.tensor([[0], [1], [1]])
    automaton = Automaton(*edges, start=0, accepting=[1], end_tokens=[0], vocab_size=126349)
    automata = AutomatonBatch.stack([automaton] * batch)
    response, noise = cells.new_zeros(batch, rows), [cells.float(), cells, cells] * is_sampled
    options = (126336, cells, automata.indices, automata.indices, torch.tensor([1, 2]), noise)
    gpu.launch_constrained(logits, response, automata, *options, cells, cells.float(), cells)


def attend(dtype, rows=128, requests=1, tokens=3097, heads=32, kv_heads=32, head_dim=128):
    queries = torch.empty(rows, heads, head_dim, dtype=dtype)
    keys = torch.empty(tokens, kv_heads, head_dim, dtype=dtype)
    offsets = torch.zeros(requests + 1, dtype=torch.int64)
    gpu.launch_attention(queries, keys, keys, offsets, offsets[1:], offsets[1:], rows)


def layer(dtype, rows, cached):
    hidden = torch.empty(rows, 4096, dtype=dtype)
    gpu.add_rms_norm(hidden, hidden if cached else None, hidden[0], 1e-5)
    heads, rotary = hidden.new_empty(rows, 96, 128), hidden.new_empty(rows, 2, 1, 128)
    cache = (hidden.new_empty(2, rows + 9, 32, 128), torch.arange(rows)) if cached else (None, None)
    gpu.rotate_and_store(heads, rotary, 32, *cache)
    gpu.swiglu(hidden.new_empty(rows, 2 * 12288))


def round_rows(recipe, dtype, hidden_size, intermediate_size):
    hidden = torch.empty(3, hidden_size, dtype=dtype)
    gpu.quantize_rows(hidden, recipe)
    gpu.add_rms_norm(hidden, hidden, hidden[0], 1e-5, recipe)
    gpu.swiglu(hidden.new_empty(3, 2 * intermediate_size), recipe)


def matmuls():
    """Every candidate of this card, for which neither the rows nor a bias needs another build."""
    values, scales = torch.empty(4096, 4096, dtype=torch.int8), torch.empty(4096)
    result = torch.empty(4096, 4096, dtype=torch.float16)
    # Only the epilogue of torch's matmul is ours to build, so its sums are not computed.
    torch._int_mm = lambda rows, weight: torch.empty(len(rows), 4096, dtype=torch.int32)
    for each in w8a8.candidates_for(launching.architecture(values.device)):
        for rows, bias in ((1, None), (3097, result[0])):
            gpu.launch_w8a8(values[:rows], scales[:rows], values, scales, bias, result[:rows], each)


EIGHT_BIT_CASES = {
    "matmuls": matmuls,
    "w8a8 at LLaDA-V's widths": lambda: round_rows("w8a8", torch.float16, 4096, 12288),
}
# The widest rows of any family are built for only two cards, which also have float8.
WIDEST_CASES = {
    "w8a8 at Dream-VL's widths": lambda: round_rows("w8a8", torch.bfloat16, 3584, 18944),
    "fp8 at Dream-VL's widths": lambda: round_rows("fp8", torch.bfloat16, 3584, 18944),
}
CASES = {
    "select 16": lambda: select(1, 16),
    "select 65 to 128": lambda: [
        select(b, n, k) for b, n, k in [(1, 128, 1), (16, 65, 16), (3, 96, 7)]
    ],
    "select 1024": lambda: select(64, 1024, per_row=True),
    "select 128, bfloat16, sorted": lambda: select(32, 128, dtype=torch.bfloat16, order=True),
    "select 1024, sorted": lambda: select(32, 1024, order=True),
    "select 128, float64": lambda: select(1, 128, dtype=torch.float64),
    "select 128, accept": lambda: select(1, 128, dtype=torch.bfloat16, accept=FACTOR),
    "select 1024, accept by row": lambda: select(8, 1024, per_row=True, accept=torch.ones(8, 2)),
    "top 65 to 128": lambda: [top(1, 128, 1), top(16, 65, 0), top(3, 96, 16)],
    "top 1024, by a rule": lambda: top(4, 1024, 1, FACTOR),
    "top 256, by an entropy bound": lambda: top(1, 256, 1, bound=0.1),
    "top 1024, all rules by row": lambda: top(4, 1024, 1, torch.ones(4, 2), torch.ones(4)),
    "predict 1 to 512 rows": lambda: [predict(rows, torch.bfloat16) for rows in (1, 16, 33, 512)],
    "predict argmax": lambda: predict(32, torch.float32, confidence=False),
    "predict sampled": lambda: predict(32, torch.float16, temperature=1.0),
    "predict sampled by row": lambda: predict(32, torch.float32, per_row=True),
    "predict wide margin": lambda: predict(32, torch.bfloat16, stride=126464, score=1),
    "predict log margin": lambda: predict(32, torch.float32, per_row=True, score=2),
    "predict wide entropy": lambda: predict(32, torch.bfloat16, stride=126464, score=3),
    "predict wide": lambda: [predict(rows, torch.bfloat16, stride=126464) for rows in (1, 32)],
    "filter wide, by row": lambda: predict(
        32, torch.bfloat16, per_row=True, stride=126464, score=3, **EVERY_PREDICT_OPTION
    ),
    "filter greedy": lambda: [predict(32, torch.float32, top_k=k) for k in (1, 16, 50)],
    "constrained": lambda: [constrained(*size, torch.bfloat16) for size in [(1, 1), (128, 8)]],
    "constrained sampled": lambda: constrained(32, 2, torch.float32, is_sampled=True),
    "attend wide, bfloat16": lambda: [
        attend(torch.bfloat16, rows, requests) for rows, requests in [(128, 1), (99, 8), (112, 16)]
    ],
    "attend wide, float16, unsplit": lambda: attend(torch.float16, 1344, 8),
    "attend wide, float16, grouped": lambda: attend(torch.float16, 16, 1, 999, 28, 4, 16),
    "attend float32": lambda: attend(torch.float32, 32),
    "attend float32, narrow": lambda: attend(torch.float32, 32, head_dim=16),
    "layer wide, cached": lambda: [layer(torch.bfloat16, rows, True) for rows in (1, 16, 93)],
    "layer wide, float32": lambda: layer(torch.float32, 93, False),
}


def main(target, group):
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
    cases = CASES
    if group == "eight-bit":
        cases = EIGHT_BIT_CASES | (WIDEST_CASES if target in ("sm_89", "sm_90") else {})
    for name, case in cases.items():
        builds.clear()
        case()
        report[name] = [{"kernel": build.name, **resources(build)} for build in builds.values()]
    if group != "eight-bit":
        tiles = attention.choose_tiles(torch.bfloat16, 128, torch.device("cpu"))
        report["attend wide, bfloat16"][0]["per_multiprocessor"] = tiles.per_multiprocessor
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
