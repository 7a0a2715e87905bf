"""Tiny checkpoints in each family's real format, made from the conformance data's recipes."""

import json
import math
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import lown

DATA = Path(__file__).parents[1] / "tests" / "conformance" / "data"


def read(family, name):
    return json.loads((DATA / family / f"{name}.json").read_text())


def make_tensors(family):
    tensors = {}
    for recipe in read(family, "tensors"):
        noise = np.random.RandomState(zlib.crc32(recipe["name"].encode())).standard_normal(
            recipe["shape"]
        )
        tensors[recipe["name"]] = torch.from_numpy(recipe["mean"] + recipe["std"] * noise).float()
    return tensors


def shard_names(names, shards):
    return {
        name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors"
        for i, name in enumerate(names)
    }


def write_checkpoint(folder, config, tensors, shards=1):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    files = shard_names(tensors, shards)
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def write_tiny(family, folder):
    """A family's conformance checkpoint. Any image tokenizer goes in a folder inside it."""
    if family == "dream-vl":
        pytest.importorskip("transformers.models.qwen2_vl", reason="needs transformers 4.45")
    write_checkpoint(folder, read(family, "config"), make_tensors(family), shards=3)
    if (DATA / family / "preprocessor_config.json").exists():
        shutil.copy(DATA / family / "preprocessor_config.json", folder)
    second = f"{family}/image_tokenizer"
    if (DATA / second).exists():
        inner = folder / "image_tokenizer"
        write_checkpoint(inner, read(second, "config"), make_tensors(second))
        (inner / "model.safetensors").rename(inner / "pytorch_model.safetensors")
    return folder


def load_tiny(folder, device="cpu", dtype="float32", **options):
    if (folder / "image_tokenizer").exists():
        options["image_tokenizer"] = folder / "image_tokenizer"
    return lown.load(folder, device, dtype, **options)


def write_hollow(folder, config, shapes, shards=4):
    """A bfloat16 checkpoint of zeros, in sparse files, which take no room on the disk."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    files = shard_names(shapes, shards)
    for file in set(files.values()):
        header, end = {}, 0
        for name in (name for name in shapes if files[name] == file):
            start, end = end, end + 2 * math.prod(shapes[name])
            header[name] = {"dtype": "BF16", "shape": shapes[name], "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with (folder / file).open("wb") as shard:
            shard.write(len(text).to_bytes(8, "little") + text)
            shard.truncate(8 + len(text) + end)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder
