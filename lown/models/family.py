"""What tells one family of models from another."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

from lown.checkpoints.checkpoint import Checkpoint
from lown.layers.names import LanguageNames
from lown.text.chat import ChatFormat
from lown.vision.encoder import VisionEncoder
from lown.vision.sampling import FrameSampling


@dataclass(frozen=True)
class ConfigKeys:
    """A family's names, in config.json, for the language model's sizes."""

    layers: str
    width: str
    heads: str
    kv_heads: str
    ffn_width: str


@dataclass(frozen=True)
class Family:
    """Every fact about a family. No other part of the package knows one by name.

    Tokens are given by name, since a checkpoint's own tokenizer decides their ids.
    """

    name: str

    # Recognition. The config's model_type, in lower case, is tried before any weights download.
    has_model_type: Callable[[str], bool]
    recognises: Callable[[Checkpoint, str], bool]  # given the checkpoint's name in lower case

    # The language model.
    tensors: LanguageNames
    config_keys: ConfigKeys
    supported_config: dict[str, object]  # other values of these keys are refused
    gpu_dtype: torch.dtype

    # Text. The ids are those of the released tokenizer, for a checkpoint that comes without one.
    control_tokens: Mapping[str, int]
    mask_token: str
    chat: ChatFormat

    # Builds the vision side on the meta device, given the language model's width and whether to
    # pool the images.
    make_vision: Callable[[Checkpoint, int, bool], VisionEncoder]

    # Why a relative is not supported, by a word in its model_type; and a check that raises for
    # one that only its tensors give away.
    unsupported_model_types: Mapping[str, str] = field(default_factory=dict)
    refuse_lookalikes: Callable[[Checkpoint], None] | None = None

    qkv_bias: bool = False
    logit_shift: int = 0  # a position's logits come from the row this many before it
    rotate_in_float32: bool = False
    cut_head_to_tokenizer: bool = False

    banned: tuple[str, ...] = ()  # the mask token always is
    stops: tuple[str, ...] = ()
    repeatable: str | None = None
    text_ends_at: tuple[str, ...] = ()
    hidden_from_text: tuple[str, ...] = ()
    think_switch: str | None = None  # follows a question, with {} for "think" or "no_think"

    pool_images: bool = False
    unpooled_release: str | None = None  # a word in the name of a release that does not pool
    frame_sampling: FrameSampling | None = None  # None: not trained on video
