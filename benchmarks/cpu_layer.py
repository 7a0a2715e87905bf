"""One whole layer of a FULL forward at LLaDA-V's widths, on a CPU. `python -m benchmarks.cpu_layer`

The layers are all but a hundredth of such a forward. Times are medians, taken in turns.
"""

import argparse
import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.matmuls import as_torchao_int8
from benchmarks.measuring import seconds
from benchmarks.random_models import REAL, RandomWeights
from benchmarks.results import store
from lown.evaluation.table import markdown_table
from lown.layers.transformer import Transformer
from lown.models.llada_v import LLADA_V
from lown.models.warm_up import preparing_kernels
from lown_kernels.cpu_matmul import has_vnni

PRECISIONS = ("float32", "w8a8", "bfloat16", "torchao")


def forward_at(precision: str, num_rows: int) -> Callable[[], object]:
    quantize = "w8a8" if precision == "w8a8" else None
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    config = replace(REAL, num_layers=1, vocab_size=1, embedding_rows=1, quantize=quantize)
    transformer = Transformer.blank(config)
    with preparing_kernels(transformer, "cpp", torch.device("cpu"), dtype):
        transformer.load(RandomWeights(), LLADA_V.tensors, torch.device("cpu"), dtype)
    if precision == "torchao":
        transformer.blocks = as_torchao_int8(transformer.blocks)
    hidden, rows = torch.randn(num_rows, config.hidden_size, dtype=dtype), torch.arange(num_rows)
    return partial(transformer.run_sequences, hidden, [num_rows], rows, rows)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=3097)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--precisions",
        nargs="+",
        choices=PRECISIONS,
        # Without VNNI the last two are emulated, and take minutes.
        default=PRECISIONS if has_vnni() else PRECISIONS[:2],
    )
    parser.add_argument("--json", type=Path, help="add the results to this file")
    args = parser.parse_args()
    forwards = {name: forward_at(name, args.rows) for name in ("float32", *args.precisions)}
    turns = [{name: seconds(run) for name, run in forwards.items()} for _ in range(args.rounds)]
    times = {name: statistics.median(turn[name] for turn in turns) for name in forwards}
    rows = [[name, f"{time:.2f}", f"{time / times['float32']:.2f}"] for name, time in times.items()]
    heading = f"{args.rows} rows, {'with' if has_vnni() else 'without'} VNNI"
    print(markdown_table([[heading, "seconds", "of float32's time"], *rows]))
    store(args.json, "cpu_layer_seconds", times)


if __name__ == "__main__":
    main()
