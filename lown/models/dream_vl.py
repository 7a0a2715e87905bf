"""Dream-VL (Dream-org/Dream-VL-7B): Qwen2-VL's tower, and a Qwen2 whose logits are shifted."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from lown.checkpoints.checkpoint import Checkpoint
from lown.checkpoints.files import read_json_object, require_values
from lown.errors import check_integer, check_number
from lown.models.family import Family
from lown.models.llada_v import LLADA_V
from lown.text.chat import PLACEHOLDER, ChatFormat
from lown.vision.qwen2_vl import Preprocessing, Qwen2VLConfig, Qwen2VLEncoder

END_OF_TEXT = "<|endoftext|>"
START_OF_TURN = "<|im_start|>"
END_OF_TURN = "<|im_end|>"
START_OF_VISION = "<|vision_start|>"
IMAGE_PAD = "<|image_pad|>"
MASK = "<|mask|>"

RELEASED_IDS = {
    END_OF_TEXT: 151643,
    START_OF_TURN: 151644,
    END_OF_TURN: 151645,
    START_OF_VISION: 151652,
    "<|vision_end|>": 151653,
    "<|vision_pad|>": 151654,
    IMAGE_PAD: 151655,
    "<|video_pad|>": 151656,
    MASK: 151666,
}

# Qwen2's: contractions, words, single digits, punctuation, line breaks and other whitespace.
_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)

CHAT = ChatFormat(
    # The last newline is an expression, since Jinja would drop it.
    template=(
        "{% if messages[0]['role'] != 'system' %}"
        "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
        "{% endif %}{% for turn in messages %}"
        "<|im_start|>{{ turn['role'] }}\n{{ turn['content'] }}<|im_end|>\n"
        "{% endfor %}<|im_start|>assistant{{ '\n' }}"
    ),
    system_message=None,  # the template supplies it, so a fine-tune's own may supply another
    between_visuals="",
    after_visuals="",
    strips_messages=False,
    typed_placeholders=("<image>", IMAGE_PAD),
)


def _check_prompt(ids: Sequence[int], control_ids: Mapping[str, int]) -> None:
    if ids[-1] == PLACEHOLDER:
        raise ValueError(
            "the prompt must not end in an image's placeholder: its last token predicts the "
            "answer's first, also where the image is left out"
        )
    marker = control_ids[START_OF_VISION]
    if (marker, PLACEHOLDER) in itertools.pairwise(ids):
        raise ValueError(
            f"{START_OF_VISION} ({marker}) before an image asks for grid positions, which Dream-VL "
            "was not trained with and which are not supported: leave the vision markers out"
        )


def _make_vision(checkpoint: Checkpoint, language_width: int, pool_images: bool) -> Qwen2VLEncoder:
    if pool_images:
        raise ValueError("pool_images does not apply to Dream-VL: lower max_pixels instead")
    config = _tower_config(checkpoint)
    preprocessing = _preprocessing(checkpoint.folder / "preprocessor_config.json", config)
    return Qwen2VLEncoder(config, preprocessing, language_width)


def _tower_config(checkpoint: Checkpoint) -> Qwen2VLConfig:
    """transformers saves only those of the tower's sizes that differ from their defaults."""
    where = f"{checkpoint.config_path}: vision_config"
    stated = checkpoint.config.get("vision_config") or {}
    if not isinstance(stated, dict):
        raise ValueError(f"{where} must be an object")
    require_values(where, stated, {"hidden_act": "quick_gelu"})
    sizes = {
        key: check_integer(f"{where}.{key}", stated.get(key, usual), 1, 2**14)
        for key, usual in asdict(Qwen2VLConfig()).items()
    }
    config = Qwen2VLConfig(**sizes)
    if config.embed_dim % (4 * config.num_heads):
        raise ValueError(
            f"{where}: {config.num_heads} heads do not fit a width of {config.embed_dim}"
        )
    # The last block must be stored, so that a wild depth is refused before any block is built.
    checkpoint.shape(f"visual.blocks.{config.depth - 1}.norm1.weight", 1)
    return config


def _preprocessing(path: Path, tower: Qwen2VLConfig) -> Preprocessing:
    """The release's values stand in for any that the file lacks."""
    stated = read_json_object(path) if path.exists() else {}
    supported = {
        "patch_size": tower.patch_size,
        "temporal_patch_size": tower.temporal_patch_size,
        "merge_size": tower.spatial_merge_size,
        "resample": 3,  # bicubic
        "rescale_factor": 1 / 255,
        **dict.fromkeys(("do_resize", "do_rescale", "do_normalize"), True),
    }
    require_values(str(path), stated, supported)
    usual = Preprocessing()
    lowest = check_integer(f"{path}: min_pixels", stated.get("min_pixels", usual.min_pixels), 1)
    highest = stated.get("max_pixels", usual.max_pixels)
    return Preprocessing(
        min_pixels=lowest,
        max_pixels=check_integer(f"{path}: max_pixels", highest, lowest),
        mean=_channels(f"{path}: image_mean", stated.get("image_mean") or usual.mean, zero=True),
        std=_channels(f"{path}: image_std", stated.get("image_std") or usual.std, zero=False),
    )


def _channels(name: str, values: object, zero: bool) -> tuple[float, ...]:
    if not isinstance(values, (list, tuple)) or len(values) != 3:
        raise ValueError(f"{name} must be three numbers, for red, green and blue")
    return tuple(check_number(name, value, 1, zero=zero) for value in values)


DREAM_VL = Family(
    name="dream-vl",
    has_model_type=lambda model_type: model_type == "dream-vl",
    recognises=lambda checkpoint, _: "model.embed_tokens.weight" in checkpoint.shapes,
    tensors=LLADA_V.tensors,  # both have Llama's names
    config_keys=LLADA_V.config_keys,
    supported_config={
        "hidden_act": "silu",
        "projector_hidden_act": "gelu",
        "rope_scaling": None,
        "use_sliding_window": False,
        "tie_word_embeddings": False,
    },
    gpu_dtype=torch.bfloat16,
    control_tokens=RELEASED_IDS,
    mask_token=MASK,
    chat=CHAT,
    make_vision=_make_vision,
    qkv_bias=True,
    logit_shift=1,
    split_pattern=_SPLIT_PATTERN,
    prompt_limit=32768,  # its own evaluation gives one image up to 16,384 tokens
    check_prompt=_check_prompt,
    option_defaults={"schedule": "dream", "top_k": 50},
    repeatable=END_OF_TEXT,
    text_ends_at=(END_OF_TURN, END_OF_TEXT),
)
