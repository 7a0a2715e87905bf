"""MMaDA (Gen-Verse/MMaDA-8B-MixCoT): LLaDA with MAGVIT-v2's image codes in its vocabulary."""

import re

import torch

from lown.checkpoints.checkpoint import Checkpoint
from lown.models import llada
from lown.models.family import Family
from lown.models.lavida import LAVIDA
from lown.text.chat import ChatFormat
from lown.vision.magvit import NORM_GROUPS, MagvitConfig, MagvitEncoder

# This is the text tokenizer's length. The config's llm_vocab_size is another, larger number.
FIRST_IMAGE_ID = 126349
# Three of LLaDA's reserved tokens, which MMaDA uses by number: its tokenizer has no such names.
_UNDERSTAND_IMAGE = 126089
_START_OF_IMAGE = 126084
_END_OF_IMAGE = 126085

CHAT = ChatFormat(
    # The last newline is an expression, since Jinja would drop it.
    template=(
        "<|startoftext|>{% for turn in messages %}"
        "<|start_header_id|>{{ turn['role'] }}<|end_header_id|>\n{{ turn['content'] }}<|eot_id|>"
        "{% endfor %}<|start_header_id|>assistant<|end_header_id|>{{ '\n' }}"
    ),
    system_message=None,
    between_visuals="",
    after_visuals="",
    overrides_checkpoint=True,  # as the authors' demo does: a release may carry LLaDA's template
    visual_markers=((_UNDERSTAND_IMAGE, _START_OF_IMAGE), (_END_OF_IMAGE,)),
)


def _recognises(checkpoint: Checkpoint, name: str) -> bool:
    config = checkpoint.config
    kind = f"{config.get('architectures')} {config.get('model_type')}"
    says_so = "mmada" in kind.lower() or config.get("codebook_size") is not None
    return says_so and LAVIDA.recognises(checkpoint, name)


def _make_vision(
    image_tokenizer: Checkpoint, _hidden_size: int, pool_images: bool
) -> MagvitEncoder:
    if pool_images:
        raise ValueError("pool_images does not apply to MMaDA, whose visual tokens are codes")
    return MagvitEncoder(_encoder_config(image_tokenizer), FIRST_IMAGE_ID)


def _encoder_config(checkpoint: Checkpoint) -> MagvitConfig:
    """Return the image tokenizer's sizes, from its tensors: its config.json holds none."""
    if "encoder.conv_in.weight" not in checkpoint.shapes:
        raise ValueError(
            f"{checkpoint.folder}: this image_tokenizer is no MAGVIT-v2, since it has no tensor "
            f"encoder.conv_in.weight; use {MMADA.image_tokenizer}"
        )

    def outputs(layer: str) -> int:
        return checkpoint.shape(f"encoder.{layer}.weight", 4)[0]

    def count(layers: str) -> int:
        numbered = re.compile(re.escape(f"encoder.{layers}.") + r"(\d+)\.")
        return len({match[1] for name in checkpoint.shapes if (match := numbered.match(name))})

    levels = range(max(count("down"), 1))
    config = MagvitConfig(
        stem_width=outputs("conv_in"),
        widths=tuple(outputs(f"down.{level}.block.0.conv1") for level in levels),
        blocks=tuple(count(f"down.{level}.block") for level in levels),
        bits=outputs("conv_out"),
    )
    widths = (config.stem_width, *config.widths)
    if config.side == 0 or any(width % NORM_GROUPS for width in widths):
        raise ValueError(
            f"{checkpoint.folder}: an image_tokenizer with the widths {list(widths)} is not "
            f"supported: each must be a multiple of {NORM_GROUPS}, in at most 10 levels"
        )
    return config


MMADA = Family(
    name="mmada",
    has_model_type=lambda model_type: model_type == "mmada" or llada.has_model_type(model_type),
    recognises=_recognises,
    tensors=LAVIDA.tensors,  # both are LLaDA under OLMo's names
    config_keys=LAVIDA.config_keys,
    supported_config=LAVIDA.supported_config,
    gpu_dtype=torch.bfloat16,
    control_tokens={name: llada.RELEASED_IDS[name] for name in llada.CHAT_TOKENS},
    mask_token=llada.MASK,
    chat=CHAT,
    make_vision=_make_vision,
    image_tokenizer="showlab/magvitv2",
    rotate_in_float32=True,
    rotate_in_float32_key=LAVIDA.rotate_in_float32_key,
    tied_head_key=LAVIDA.tied_head_key,
    first_image_id=FIRST_IMAGE_ID,
    repeatable=llada.END_OF_TEXT,
    text_ends_at=(llada.END_OF_TURN, llada.END_OF_TEXT),
)
