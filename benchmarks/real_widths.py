"""Checkpoints with each architecture's real widths, two language layers and random weights.

The vision side is whole. `benchmarks.loading` loads them.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from benchmarks.random_models import REAL, RandomWeights, llada_v_files
from lown.layers.transformer import Transformer, TransformerConfig
from lown.models.dream_vl import DREAM_VL
from lown.models.family import Family
from lown.models.mmada import FIRST_IMAGE_ID, MMADA
from lown.vision.magvit import MagvitConfig, MagvitEncoder
from lown.vision.qwen2_vl import Preprocessing, Qwen2VLConfig, Qwen2VLEncoder
from support.byte_tokenizer import write_bare_vocabulary, write_byte_tokenizer
from support.checkpoints import shard_names

Shapes = dict[str, torch.Size]
_SHARDS = 3
_DREAM_VL = TransformerConfig(
    num_layers=2,
    hidden_size=3584,
    num_heads=28,
    num_kv_heads=4,
    intermediate_size=18944,
    vocab_size=152064,
    embedding_rows=152064,
    rope_theta=1e6,
    norm_eps=1e-6,
    max_positions=DREAM_VL.prompt_limit,
    qkv_bias=True,
)
_MMADA = replace(REAL, num_layers=2, vocab_size=134656, embedding_rows=134656)


def _write_llada_v(folder: Path) -> dict[str, Any]:
    _write_shards(folder, *llada_v_files(layers=2))
    write_byte_tokenizer(folder, REAL.vocab_size)
    return {}


def _write_dream_vl(folder: Path) -> dict[str, Any]:
    config, shapes = _language_files(DREAM_VL, _DREAM_VL)
    vision = Qwen2VLEncoder(Qwen2VLConfig(), Preprocessing(), _DREAM_VL.hidden_size)
    config["vision_config"] = asdict(vision.config)
    _write_shards(folder, config, shapes | _shapes(vision.stored_tensors()))
    write_bare_vocabulary(folder, size=151643)
    return {}


def _write_mmada(folder: Path) -> dict[str, Any]:
    _write_shards(folder, *_language_files(MMADA, _MMADA))
    write_byte_tokenizer(folder, FIRST_IMAGE_ID)
    inner = folder / "image_tokenizer"
    inner.mkdir()
    (inner / "config.json").write_text(json.dumps({"_class_name": "MAGVITv2"}))
    shapes = _shapes(MagvitEncoder(MagvitConfig(), FIRST_IMAGE_ID).stored_tensors())
    _write_weights(inner / "pytorch_model.safetensors", shapes, torch.float32)
    return {"image_tokenizer": inner}


# Each fills a folder, and returns the options that `lown.load` needs beside it.
WRITERS = {"llada-v": _write_llada_v, "dream-vl": _write_dream_vl, "mmada": _write_mmada}


def _shapes(tensors: Iterable[tuple[str, torch.Tensor]]) -> Shapes:
    return {name: tensor.shape for name, tensor in tensors}


def _language_files(family: Family, language: TransformerConfig) -> tuple[dict[str, Any], Shapes]:
    config = {key: getattr(language, size) for size, key in vars(family.config_keys).items()}
    config["model_type"] = family.name
    config["rope_theta"] = language.rope_theta
    config["rms_norm_eps"] = language.norm_eps
    return config, _shapes(Transformer.blank(language).stored_tensors(family.tensors))


def _write_shards(folder: Path, config: dict[str, Any], shapes: Shapes) -> None:
    files = shard_names(shapes, _SHARDS)
    for file in set(files.values()):
        its_shapes = {name: shape for name, shape in shapes.items() if files[name] == file}
        _write_weights(folder / file, its_shapes, torch.bfloat16)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def _write_weights(path: Path, shapes: Shapes, dtype: torch.dtype) -> None:
    tensors = {name: torch.empty(shape, dtype=dtype) for name, shape in shapes.items()}
    for name, tensor in tensors.items():
        RandomWeights().copy_into(name, tensor)
    save_file(tensors, path)
