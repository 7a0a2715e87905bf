"""Checkpoints of Dream-VL and MMaDA with the real widths, two language layers and random weights.

The vision side is whole. `benchmarks.loading` loads them.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from benchmarks.random_models import REAL, RandomWeights
from lown.layers.transformer import Transformer, TransformerConfig
from lown.models.dream_vl import DREAM_VL
from lown.models.family import Family
from lown.models.mmada import FIRST_IMAGE_ID, MMADA
from lown.vision.magvit import MagvitConfig, MagvitEncoder
from lown.vision.qwen2_vl import Preprocessing, Qwen2VLConfig, Qwen2VLEncoder
from tests.byte_tokenizer import write_bare_vocabulary, write_byte_tokenizer

Blanks = Iterable[tuple[str, torch.Tensor]]
_SHARDS = 4
_DREAM_VL = TransformerConfig(
    layers=2,
    width=3584,
    heads=28,
    kv_heads=4,
    ffn_width=18944,
    vocab=152064,
    embedding_rows=152064,
    rope_theta=1e6,
    norm_eps=1e-6,
    max_positions=DREAM_VL.prompt_limit,
    qkv_bias=True,
)
_MMADA = replace(REAL, layers=2, vocab=134656, embedding_rows=134656)


def write_checkpoint(family: str, folder: Path) -> dict[str, Any]:
    """Returns the options that `lown.load` needs beside the folder."""
    return {"dream-vl": _write_dream_vl, "mmada": _write_mmada}[family](folder)


def _write_dream_vl(folder: Path) -> dict[str, Any]:
    vision = Qwen2VLEncoder(Qwen2VLConfig(), Preprocessing(), _DREAM_VL.width)
    _write_model(
        folder, DREAM_VL, _DREAM_VL, vision.stored_tensors(), vision_config=asdict(vision.config)
    )
    write_bare_vocabulary(folder, size=151643)
    return {}


def _write_mmada(folder: Path) -> dict[str, Any]:
    _write_model(folder, MMADA, _MMADA, ())
    write_byte_tokenizer(folder, FIRST_IMAGE_ID)
    inner = folder / "image_tokenizer"
    inner.mkdir()
    (inner / "config.json").write_text(json.dumps({"_class_name": "MAGVITv2"}))
    blanks = MagvitEncoder(MagvitConfig(), FIRST_IMAGE_ID).stored_tensors()
    _write_weights(inner / "pytorch_model.safetensors", blanks, torch.float32)
    return {"image_tokenizer": inner}


def _write_model(
    folder: Path, family: Family, language: TransformerConfig, vision: Blanks, **stated: Any
) -> None:
    blanks = [*Transformer.blank(language).stored_tensors(family.tensors), *vision]
    files = {}
    for shard in range(_SHARDS):
        file = f"model-{shard + 1:05}-of-{_SHARDS:05}.safetensors"
        _write_weights(folder / file, blanks[shard::_SHARDS], torch.bfloat16)
        files |= {name: file for name, _ in blanks[shard::_SHARDS]}
    config = {
        **{key: getattr(language, size) for size, key in vars(family.config_keys).items()},
        "model_type": family.name,
        "rope_theta": language.rope_theta,
        "rms_norm_eps": language.norm_eps,
        **stated,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def _write_weights(path: Path, blanks: Blanks, dtype: torch.dtype) -> None:
    tensors = {name: torch.empty(blank.shape, dtype=dtype) for name, blank in blanks}
    for name, tensor in tensors.items():
        RandomWeights().copy_into(name, tensor)
    save_file(tensors, path)
