"""The int8 matmul beside the dense one and its peers. `python -m benchmarks.matmuls`

Each time is the sum over a block's four matmuls, at LLaDA-V's widths. On a GPU it is the device's
time in float16, with a cold L2 cache. On a CPU the dense matmuls are in float32.
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.measuring import median_seconds, report_figure
from benchmarks.random_models import SHAPES
from benchmarks.results import store
from lown.errors import one_line
from lown.evaluation.table import markdown_table
from lown.layers.precisions import quiet_torchao
from lown_kernels import W8A8Linear, quantize_rows, tune_w8a8

# Given a dense layer and its input, each prepares a call that returns the layer's output.
Prepare = Callable[[nn.Linear, Tensor], Callable[[], Tensor]]
_LARGEST_ERROR = 0.05
_INT_MM = "torch._int_mm alone"


def dense(linear: nn.Linear, rows: Tensor) -> Callable[[], Tensor]:
    return partial(linear, rows)


def matmul_alone(linear: nn.Linear, rows: Tensor) -> Callable[[], Tensor]:
    """In a model, the norm and SwiGLU round the rows of three matmuls in four."""
    return partial(W8A8Linear.from_linear(linear), quantize_rows(rows))


def with_rounding(linear: nn.Linear, rows: Tensor) -> Callable[[], Tensor]:
    return partial(W8A8Linear.from_linear(linear), rows)


def int_mm_alone(linear: nn.Linear, rows: Tensor) -> Callable[[], Tensor]:
    """It gives the int32 sums, and neither rounds nor scales."""
    return partial(torch._int_mm, quantize_rows(rows).values, quantize_rows(linear.weight).values.T)


def as_torchao_int8(module: nn.Module) -> nn.Module:
    """Return a copy whose linear layers take torchao's dynamic int8."""
    with quiet_torchao():
        from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_
    module = copy.deepcopy(module)
    quantize_(module, Int8DynamicActivationInt8WeightConfig())
    return module


def torchao(linear: nn.Linear, rows: Tensor) -> Callable[[], Tensor]:
    return partial(as_torchao_int8(linear), rows)


def comfy_kitchen(linear: nn.Linear, rows: Tensor) -> Callable[[], Tensor]:
    """Its rotation is ours, so it can take our weights."""
    from comfy_kitchen import int8_linear

    values, scales = quantize_rows(linear.weight)
    options = {"out_dtype": rows.dtype, "convrot": True, "convrot_groupsize": 64}
    return partial(int8_linear, rows, values, scales[:, None], **options)


IMPLEMENTATIONS: dict[str, Prepare] = {
    "dense": dense,
    "w8a8_matmul": matmul_alone,
    "quantize_rows and w8a8_matmul": with_rounding,
    _INT_MM: int_mm_alone,
    "torchao, eager": torchao,
    "comfy-kitchen": comfy_kitchen,
}


def milliseconds(name: str, linear: nn.Linear, rows: Tensor) -> float:
    """Check an implementation's result, and then time it."""
    call = IMPLEMENTATIONS[name](linear, rows)
    result, expected = call().float(), linear(rows).float()
    if name == _INT_MM:
        result *= quantize_rows(rows).scales[:, None] * quantize_rows(linear.weight).scales
    if not (result - expected).norm() <= _LARGEST_ERROR * expected.norm():
        raise RuntimeError("its result is wrong")
    if not rows.is_cuda:
        return 1000 * median_seconds(call, 3)
    from triton.testing import do_bench

    return do_bench(call, warmup=20, rep=50, return_mode="median")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rows", type=int, nargs="+", default=[3097, 168])
    parser.add_argument("--json", type=Path, help="add the results to this file")
    args = parser.parse_args()
    dtype = torch.float32 if args.device == "cpu" else torch.float16
    place = {"device": args.device, "dtype": dtype}
    shapes = SHAPES[args.shape][0].layer_sizes.matrix_shapes
    layers = [nn.Linear(width, outputs, bias=False, **place) for outputs, width in shapes]
    tune_w8a8(shapes, args.device, dtype)

    times: dict[str, dict[int, float]] = {}
    for name in IMPLEMENTATIONS:
        try:
            for num_rows in args.rows:
                inputs = [torch.randn(num_rows, width, **place) for _, width in shapes]
                total = sum(map(partial(milliseconds, name), layers, inputs))
                times.setdefault(name, {})[num_rows] = total
                report_figure(f"{name}, {num_rows} rows", total, "ms")
                store(args.json, "matmul_ms", times)
        except Exception as error:  # a peer that is absent or broken must not cost the others
            if IMPLEMENTATIONS[name] in (dense, matmul_alone, with_rounding):
                raise
            print(f"{name} is left out: {one_line(error)}", flush=True)

    cells = [["ms, and the speed-up over dense", *(f"{num_rows} rows" for num_rows in args.rows)]]
    for name, its_times in times.items():
        figures = [f"{ms:.3f} ({times['dense'][n] / ms:.2f})" for n, ms in its_times.items()]
        cells.append([name, *figures, *["-"] * (len(args.rows) - len(figures))])
    print(markdown_table(cells))


if __name__ == "__main__":
    main()
