"""What tells one family of models from another."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from lown.checkpoints.checkpoint import Checkpoint
from lown.models.tensor_names import LanguageNames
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
    """Tokens are named here, since a checkpoint's own tokenizer decides their ids."""

    name: str
    # Given the checkpoint and its name in lower case.
    recognises: Callable[[Checkpoint, str], bool]
    tensors: LanguageNames
    config_keys: ConfigKeys
    supported_config: dict[str, object]  # other values of these keys are refused
    gpu_dtype: torch.dtype
    rotate_in_float32: bool = False
    cut_head_to_tokenizer: bool = False
    banned: tuple[str, ...] = ()  # the mask token always is
    stops: tuple[str, ...] = ()
    repeatable: str | None = None
    text_ends_at: tuple[str, ...] = ()
    hidden_from_text: tuple[str, ...] = ()
    pool_images: bool = False
    think_switch: str | None = None  # follows a question, with {} for "think" or "no_think"
    frame_sampling: FrameSampling | None = None  # None: not trained on video
