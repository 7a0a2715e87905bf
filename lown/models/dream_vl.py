"""Dream-VL (Dream-org/Dream-VL-7B): Qwen2-VL's tower, and a Qwen2 whose logits are shifted."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import asdict

import torch

from lown.checkpoints.checkpoint import Checkpoint
from lown.checkpoints.config import Config
from lown.models.family import Family
from lown.models.llada_v import LLADA_V
from lown.models.preprocessor import read_statistics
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
    marker = control_ids.get(START_OF_VISION)
    if marker is not None and (marker, PLACEHOLDER) in itertools.pairwise(ids):
        raise ValueError(
            f"{START_OF_VISION} ({marker}) before an image asks for grid positions, which Dream-VL "
            "was not trained with and which are not supported: leave the vision markers out"
        )


def _make_vision(
    checkpoint: Checkpoint, language_hidden_size: int, pool_images: bool
) -> Qwen2VLEncoder:
    if pool_images:
        raise ValueError("pool_images does not apply to Dream-VL: lower max_pixels instead")
    tower = _tower_config(checkpoint)
    return Qwen2VLEncoder(
        tower, _preprocessing(checkpoint.preprocessor, tower), language_hidden_size
    )


def _tower_config(checkpoint: Checkpoint) -> Qwen2VLConfig:
    """Return the tower's sizes. transformers saves only those that differ from their defaults."""
    config = checkpoint.config
    config.require({"vision_config.hidden_act": "quick_gelu"})
    sizes = {
        key: config.integer(f"vision_config.{key}", usual, highest=2**14)
        for key, usual in asdict(Qwen2VLConfig()).items()
    }
    tower = Qwen2VLConfig(**sizes)
    if tower.embed_dim % (4 * tower.num_heads):
        raise ValueError(
            f"{config.where('vision_config')}: {tower.num_heads} heads do not fit a width of "
            f"{tower.embed_dim}"
        )
    if not any(name.startswith("visual.") for name in checkpoint.shapes):
        raise ValueError(
            f"{checkpoint.folder}: this checkpoint lacks its vision tower, as it may if the tower "
            "was frozen in training. Add the base model's tensors whose names start with visual."
        )
    # The last block must be stored, so that a wild depth is refused before any block is built.
    checkpoint.shape(f"visual.blocks.{tower.depth - 1}.norm1.weight", 1)
    return tower


def _preprocessing(preprocessor: Config, tower: Qwen2VLConfig) -> Preprocessing:
    """Return the preprocessor's values, or the release's for any that it lacks."""
    preprocessor.require(
        {
            "patch_size": tower.patch_size,
            "temporal_patch_size": tower.temporal_patch_size,
            "merge_size": tower.spatial_merge_size,
        }
    )
    usual = Preprocessing()
    mean, std = read_statistics(preprocessor, usual.mean, usual.std)
    # transformers 5 saves the limits on the area as if they were limits on the edges.
    min_key = preprocessor.choose_key("min_pixels", "size.min_pixels", "size.shortest_edge")
    max_key = preprocessor.choose_key("max_pixels", "size.max_pixels", "size.longest_edge")
    min_pixels = preprocessor.integer(min_key, usual.min_pixels)
    max_pixels = preprocessor.integer(max_key, usual.max_pixels, lowest=min_pixels)
    return Preprocessing(min_pixels, max_pixels, mean, std)


DREAM_VL = Family(
    name="dream-vl",
    has_model_type=lambda model_type: model_type == "dream-vl",
    recognises=lambda checkpoint, _: "model.embed_tokens.weight" in checkpoint.shapes,
    tensors=LLADA_V.tensors,  # both have Llama's names
    config_keys=LLADA_V.config_keys,
    supported_config={
        "hidden_act": "silu",
        "projector_hidden_act": "gelu",
        "use_sliding_window": False,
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
