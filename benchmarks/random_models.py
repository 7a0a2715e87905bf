"""Models with LLaDA-V's shape and random weights, which need no download."""

import copy
import random
from dataclasses import replace

import torch
from PIL import Image

import lown
from lown.devices import choose_device
from lown.engine.picture_cache import picture_cache
from lown.layers.transformer import Transformer, TransformerConfig
from lown.models.llada_v import LLADA_V, RELEASED_TOWER
from lown.models.loaded import LoadedModel
from lown.models.warm_up import preparing_kernels, tune_attention_of
from lown.text.chat import PLACEHOLDER
from lown.vision.siglip import SiglipEncoder, TowerConfig
from lown.vision.tiling import Tiling
from lown_kernels import default_backend

PINPOINTS = tuple((384 * w, 384 * h) for w in range(1, 7) for h in range(1, 7))
REAL = TransformerConfig(
    num_layers=32,
    hidden_size=4096,
    num_heads=32,
    num_kv_heads=32,
    intermediate_size=12288,
    vocab_size=126349,
    embedding_rows=126349,
    rope_theta=500000.0,
    norm_eps=1e-5,
    max_positions=16384,
)


def _narrow(layers: int, hidden_size: int, vocab: int) -> tuple[TransformerConfig, TowerConfig]:
    heads = hidden_size // 64
    language = replace(
        REAL,
        num_layers=layers,
        hidden_size=hidden_size,
        num_heads=heads,
        num_kv_heads=heads,
        intermediate_size=3 * hidden_size,
        vocab_size=vocab,
        embedding_rows=vocab,
    )
    return language, replace(
        RELEASED_TOWER, num_layers=2, hidden_size=128, num_heads=2, intermediate_size=384
    )


# Each with its image's size. "8b" has the 3,483 visual tokens of the authors' example.
SHAPES = {
    "8b": (REAL, RELEASED_TOWER, (586, 640)),
    "proportioned": (*_narrow(16, 384, 9801), (384, 384)),
    "tiny": (*_narrow(2, 64, 501), (384, 60)),
}


class RandomWeights:
    """Stands in for a checkpoint."""

    def copy_into(self, name: str, target: torch.Tensor, first_row: int = 0) -> None:
        target.normal_(mean=float("norm" in name and "bias" not in name), std=0.02)


def blank_modules(
    language: TransformerConfig, tower: TowerConfig
) -> tuple[Transformer, SiglipEncoder]:
    tiling = Tiling(384, tower.side, PINPOINTS, max_map_tiles=4, pool_images=False)
    return Transformer.blank(language), SiglipEncoder(tower, tiling, language.hidden_size, "meta")


def llada_v_files(layers: int = REAL.num_layers) -> tuple[dict[str, object], dict[str, list[int]]]:
    """Return LLaDA-V's config.json, with no vision_config as released, and each tensor's shape."""
    language = replace(REAL, num_layers=layers)
    transformer, vision = blank_modules(language, RELEASED_TOWER)
    tensors = [*transformer.stored_tensors(LLADA_V.tensors), *vision.stored_tensors()]
    config = {
        **{key: getattr(language, size) for size, key in vars(LLADA_V.config_keys).items()},
        "model_type": "llada",
        "rope_theta": language.rope_theta,
        "rms_norm_eps": language.norm_eps,
        "image_aspect_ratio": "anyres_max_4",
        "image_grid_pinpoints": PINPOINTS,
    }
    return config, {name: list(tensor.shape) for name, tensor in tensors}


def without_picture_cache(model: lown.Model) -> lown.Model:
    """Return the model with its picture cache off, so that every repeat runs the tower."""
    picture_cache(model.parts).capacity_bytes = 0
    return model


def random_model(
    shape: str, device: str = "cpu", dtype: torch.dtype | None = None, quantize: str | None = None
) -> lown.Model:
    language, tower, _ = SHAPES[shape]
    transformer, vision = blank_modules(replace(language, quantize=quantize), tower)
    dtype = dtype or (torch.float32 if device == "cpu" else torch.bfloat16)
    place = choose_device(device)
    backend = default_backend(place)
    torch.manual_seed(0)
    tune_attention_of(vision, backend, place, dtype)
    with preparing_kernels(transformer, backend, place, dtype):
        transformer.load(RandomWeights(), LLADA_V.tensors, place, dtype)
        vision.load(RandomWeights(), place, dtype)
    loaded = LoadedModel(
        family=LLADA_V,
        transformer=transformer,
        vision=vision,
        tokenizer=None,
        token_ids={name: index for index, name in enumerate(LLADA_V.control_tokens)},
        backend=backend,
        prompt_limit=16000,
        gen_length=32,
    )
    return without_picture_cache(lown.Model(f"random {shape}", loaded))


def variant(model: lown.Model, without: tuple[str, ...] = (), compile: bool = False) -> lown.Model:
    """Return a model on the same weights, with the named fast paths off."""
    transformer = copy.copy(model.parts.transformer)
    for name in set(without) - {"cuda_graphs"}:
        transformer.kernels = transformer.kernels.without(name, "it is being compared")
    if compile:
        transformer.compile_block()
    loaded = replace(model.parts, transformer=transformer)
    return without_picture_cache(
        lown.Model(model.name, loaded, cuda_graphs="cuda_graphs" not in without)
    )


def typical_request(shape: str) -> lown.Request:
    """Return a request of 40 prompt and 128 response tokens, and at "8b" 2,929 visual ones."""
    size = (640, 480) if shape == "8b" else SHAPES[shape][2]
    image = Image.effect_noise(size, 60).convert("RGB")
    prompt = [*range(100, 130), PLACEHOLDER, *range(200, 210)]
    return lown.Request(prompt, [image], gen_length=128, stop=[])


def example_request(shape: str) -> lown.Request:
    """Return the authors' example: 61 tokens of prompt, and 32 of response in 32 steps."""
    image = Image.effect_noise(SHAPES[shape][2], 60).convert("RGB")
    return lown.Request([*range(100, 145), PLACEHOLDER, *range(200, 216)], [image], stop=[])


def mixed_requests(count: int, seed: int = 0) -> list[lown.Request]:
    """Return requests of 16 steps whose pictures, prompts and responses all differ in size."""
    rng = random.Random(seed)
    return [
        lown.Request(
            [PLACEHOLDER, *range(100, 100 + rng.randint(10, 200))],
            [Image.new("RGB", (rng.randint(200, 800), rng.randint(200, 800)))],
            gen_length=rng.choice([16, 32, 64, 100, 128, 256]),
            steps=16,
            stop=[],
        )
        for _ in range(count)
    ]
