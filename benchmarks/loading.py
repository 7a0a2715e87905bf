"""Load a checkpoint with LLaDA-V's real widths and ask about a photograph.

`python -m benchmarks.loading [PHOTO]` writes 3.7 GB of random weights (2 language layers, the
whole tower, shards, no vision_config) to a temporary folder, and loads them at each precision, each
time in a new process.
"""

import argparse
import json
import multiprocessing
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

import lown
from benchmarks.measuring import extra_peak_bytes
from benchmarks.random_models import REAL, RandomWeights, llada_v_files
from tests.byte_tokenizer import write_byte_tokenizer
from tests.checkpoints import shard_names

SHARDS = 3
PRECISIONS = [("float32", None), ("bfloat16", None), ("bfloat16", "int8"), ("bfloat16", "int4")]


def write(folder: Path) -> None:
    config, shapes = llada_v_files(layers=2)
    files = shard_names(shapes, SHARDS)
    for file in set(files.values()):
        shard = {
            name: torch.empty(shape, dtype=torch.bfloat16)
            for name, shape in shapes.items()
            if files[name] == file
        }
        for name, tensor in shard.items():
            RandomWeights().copy_into(name, tensor)
        save_file(shard, folder / file)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    write_byte_tokenizer(folder, REAL.vocab)


def load_and_answer(
    folder: Path, device: str, dtype: str, quantize: str | None, photo: Path | None
) -> None:
    lown.load("demo", device, quantize=quantize)  # every import that loading makes
    loaded = []
    peak = extra_peak_bytes(
        lambda: loaded.append(lown.load(folder, device, dtype, quantize=quantize)), device
    )
    (model,) = loaded
    size = sum(
        w.nbytes
        for module in (model.parts.transformer, model.parts.vision)
        for w in module.parameters()
    )
    print(
        f"{quantize or dtype}: {size / 1e9:.2f} GB of weights; loading peaked at "
        f"{peak / size:.2f} times that",
        flush=True,
    )
    if photo:
        result = model.generate("Describe the image.", [photo], gen_length=4, steps=2)
        print(f"answered {result.text!r} (the weights are random): {result.cost}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", type=Path, nargs="?")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write(Path(name))
        for dtype, quantize in PRECISIONS:
            photo = args.photo if dtype == "bfloat16" else None
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.apply(load_and_answer, (Path(name), args.device, dtype, quantize, photo))


if __name__ == "__main__":
    main()
