"""Models with LLaDA-V's shape and random weights, which need no download."""

from dataclasses import replace

import torch
from PIL import Image

import lown
from lown.layers.transformer import Transformer, TransformerConfig
from lown.models.llada_v import LLADA_V
from lown.models.loaded import LoadedModel
from lown.text.chat import PLACEHOLDER
from lown.vision.siglip import SiglipEncoder, TowerConfig
from lown.vision.tiling import Tiling
from lown_kernels import default_backend

PINPOINTS = tuple((384 * w, 384 * h) for w in range(1, 7) for h in range(1, 7))
REAL = TransformerConfig(
    layers=32,
    width=4096,
    heads=32,
    kv_heads=32,
    ffn_width=12288,
    vocab=126349,
    embedding_rows=126349,
    rope_theta=500000.0,
    norm_eps=1e-5,
    max_positions=16384,
)
REAL_TOWER = TowerConfig(
    layers=26, width=1152, heads=16, ffn_width=4304, tile_size=384, patch_size=14
)


def _narrow(layers: int, width: int, vocab: int) -> tuple[TransformerConfig, TowerConfig]:
    heads = width // 64
    language = replace(
        REAL,
        layers=layers,
        width=width,
        heads=heads,
        kv_heads=heads,
        ffn_width=3 * width,
        vocab=vocab,
        embedding_rows=vocab,
    )
    return language, replace(REAL_TOWER, layers=2, width=128, heads=2, ffn_width=384)


# Each with its image's size. "8b" has the 3,483 visual tokens of the authors' example.
SHAPES = {
    "8b": (REAL, REAL_TOWER, (586, 640)),
    "proportioned": (*_narrow(16, 384, 9801), (384, 384)),
    "tiny": (*_narrow(2, 64, 501), (384, 60)),
}


class RandomWeights:
    """Stands in for a checkpoint."""

    def copy_into(self, name: str, target: torch.Tensor) -> None:
        target.normal_(mean=float("norm" in name and "bias" not in name), std=0.02)


def blank_modules(
    language: TransformerConfig, tower: TowerConfig
) -> tuple[Transformer, SiglipEncoder]:
    tiling = Tiling(384, tower.side, PINPOINTS, max_map_tiles=4, pool_images=False)
    return Transformer.blank(language), SiglipEncoder(tower, tiling, language.width, "meta")


def random_model(shape: str, device: str = "cpu", compile: bool = False) -> lown.Model:
    language, tower, _ = SHAPES[shape]
    transformer, vision = blank_modules(language, tower)
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    torch.manual_seed(0)
    transformer.load(RandomWeights(), LLADA_V.tensors, torch.device(device), dtype)
    vision.load(RandomWeights(), torch.device(device), dtype)
    if compile:
        transformer.compile_block()
    parts = LoadedModel(
        family=LLADA_V,
        transformer=transformer,
        vision=vision,
        tokenizer=None,
        token_ids={name: index for index, name in enumerate(LLADA_V.control_tokens)},
        backend=default_backend(device),
        prompt_limit=16000,
        gen_length=32,
    )
    return lown.Model(f"random {shape}", parts)


def example_request(shape: str) -> lown.Request:
    """As in the authors' example: 61 tokens of prompt, and 32 of response in 32 steps."""
    image = Image.effect_noise(SHAPES[shape][2], 60).convert("RGB")
    return lown.Request([*range(100, 145), PLACEHOLDER, *range(200, 216)], [image], stop=[])
