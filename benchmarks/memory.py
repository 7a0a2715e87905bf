"""The peak GPU memory of loading LLaDA-V's whole shape and answering one request.

`python -m benchmarks.memory` needs a GPU, or the dry run, which counts the allocator's bytes and
computes nothing. The checkpoint is 16.8 GB of zeros in sparse files, so it needs no disk space.
"""

import argparse
import multiprocessing
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

import lown
from benchmarks.random_models import llada_v_files, typical_request
from benchmarks.results import store
from benchmarks.scripted import no_values_on_the_dry_run, the_authors_routes
from lown.cli.memory import memory_report
from lown.evaluation.table import markdown_table
from lown.layers.precisions import device_problem
from lown.models.loading import open_model
from lown.models.options import LoadOptions
from support.checkpoints import write_hollow

# Each quantisation, with its dtype and the card that it is meant for, in GB.
TARGETS = {
    None: ("float16", 24),
    "fp8": ("bfloat16", 16),
    "w8a8": ("float16", 16),
    "int8": ("float16", 16),
    "int4": ("float16", 12),
}


def measure(folder: Path, dtype: str, quantize: str | None) -> dict[str, int]:
    """Peaks since the process began. Reserved bytes include what torch holds free for reuse."""
    request = typical_request("8b")
    with no_values_on_the_dry_run(getattr(torch, dtype), quantize), the_authors_routes():
        model = lown.load(folder, "cuda", dtype, quantize=quantize)
        peaks = {"loading": torch.cuda.max_memory_allocated()}
        model.generate(**vars(request))
        peaks["allocated"] = torch.cuda.max_memory_allocated()
        peaks["reserved"] = torch.cuda.max_memory_reserved()
        torch.cuda.empty_cache()
        model.generate(**vars(replace(request, cache="prefix")))
        peaks["reserved with a cache"] = torch.cuda.max_memory_reserved()
    assert set(model.fast_paths.values()) == {"in use"}, model.fast_paths
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="add the results to this file")
    args = parser.parse_args()
    device = torch.device("cuda", 0)
    results = {}
    with tempfile.TemporaryDirectory() as name:
        folder = write_hollow(Path(name), *llada_v_files())
        rows = memory_report(open_model(name, LoadOptions()), device)["precisions"]
        estimates = {(row["dtype"], row["quantize"]): row["total"] for row in rows}
        for quantize, (dtype, card) in TARGETS.items():
            if device_problem(quantize, device):
                continue
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                peaks = pool.apply(measure, (folder, dtype, quantize))
            estimate = {"lown info": estimates[dtype, quantize]}
            results[quantize or dtype] = {"card": card * 10**9, **estimate, **peaks}
    cells = [["GB", *results["float16"]]]
    for precision, sizes in results.items():
        cells.append([precision, *(f"{size / 1e9:.2f}" for size in sizes.values())])
    print(markdown_table(cells))
    store(args.json, "memory", results)


if __name__ == "__main__":
    main()
