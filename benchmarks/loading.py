"""Load a checkpoint with LLaDA-V's real widths and ask about a photograph.

`python -m benchmarks.loading PHOTO` writes 3.7 GB of random weights (2 language layers, the whole
tower, shards, no vision_config) to a temporary folder, and loads them in a new process.
"""

import argparse
import json
import multiprocessing
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

import lown
from benchmarks.measuring import extra_peak_bytes
from benchmarks.random_models import PINPOINTS, REAL, REAL_TOWER, RandomWeights, blank_modules
from lown.models.llada_v import LLADA_V
from tests.byte_tokenizer import write_byte_tokenizer

SHARDS = 3


def write(folder: Path) -> None:
    language = replace(REAL, layers=2)
    transformer, vision = blank_modules(language, REAL_TOWER)
    weights = dict([*transformer.stored_tensors(LLADA_V.tensors), *vision.stored_tensors()])
    files = {
        name: f"model-{i % SHARDS + 1:05}-of-{SHARDS:05}.safetensors"
        for i, name in enumerate(weights)
    }
    for file in set(files.values()):
        shard = {
            name: torch.empty(weight.shape, dtype=torch.bfloat16)
            for name, weight in weights.items()
            if files[name] == file
        }
        for name, tensor in shard.items():
            RandomWeights().copy_into(name, tensor)
        save_file(shard, folder / file)
    config = {
        **{key: getattr(language, size) for size, key in vars(LLADA_V.config_keys).items()},
        "model_type": "llada",
        "rope_theta": language.rope_theta,
        "rms_norm_eps": language.norm_eps,
        "image_aspect_ratio": "anyres_max_4",
        "image_grid_pinpoints": PINPOINTS,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    write_byte_tokenizer(folder, language.vocab)


def load_and_answer(folder: Path, device: str, dtype: str, photo: Path | None) -> None:
    lown.load("demo", device)  # every import that loading makes
    loaded = []
    peak = extra_peak_bytes(lambda: loaded.append(lown.load(folder, device, dtype)), device)
    (model,) = loaded
    size = sum(
        w.nbytes
        for module in (model.parts.transformer, model.parts.vision)
        for w in module.parameters()
    )
    print(
        f"{dtype}: {size / 1e9:.2f} GB of weights; loading peaked at {peak / size:.2f} times that",
        flush=True,
    )
    if photo:
        result = model.generate("Describe the image.", [photo], gen_length=4, steps=2)
        print(f"answered {result.text!r} (the weights are random): {result.cost}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", type=Path)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write(Path(name))
        for dtype, question in (("float32", None), ("bfloat16", args.photo)):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.apply(load_and_answer, (Path(name), args.device, dtype, question))


if __name__ == "__main__":
    main()
