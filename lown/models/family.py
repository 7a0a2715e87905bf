"""What tells one family of models from another."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from lown.checkpoints.checkpoint import Checkpoint
from lown.layers.names import LanguageNames
from lown.text.chat import ChatFormat
from lown.text.tokenizer import Tokenizer
from lown.text.tokenizer_files import has_vocabulary
from lown.vision.encoder import VisionEncoder
from lown.vision.sampling import FrameSampling


@dataclass(frozen=True)
class ConfigKeys:
    """A family's names, in config.json, for the language model's sizes."""

    num_layers: str
    hidden_size: str
    num_heads: str
    num_kv_heads: str
    intermediate_size: str


@dataclass(frozen=True)
class Family:
    """Every fact about a family. Nothing else in the package knows one by name.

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

    # Builds the vision side on the meta device, given the checkpoint that holds its tensors, the
    # language model's hidden size, and whether to pool the images.
    make_vision: Callable[[Checkpoint, int, bool], VisionEncoder]
    # The usual hub id of a second checkpoint that holds the vision side's tensors, if one does.
    image_tokenizer: str | None = None

    # Similar models that are not supported. The first maps a word of their model_type to the
    # reason. The second raises for those that can be told only by their tensors.
    unsupported_model_types: Mapping[str, str] = field(default_factory=dict)
    refuse_lookalikes: Callable[[Checkpoint], None] | None = None

    qkv_bias: bool = False
    logit_shift: int = 0  # a position's logits come from the row this many before it
    rotate_in_float32: bool = False
    rotate_in_float32_key: str | None = None  # the key of config.json that can say otherwise
    tied_head_key: str = "tie_word_embeddings"  # says that the head is the embedding
    cut_head_to_tokenizer: bool = False

    split_pattern: str | None = None  # splits words, for a tokenizer that is a bare vocabulary
    first_image_id: int | None = None  # where an image's codes start in the vocabulary
    prompt_limit: int = 16384  # in tokens, unless the config states one
    # Raises for a prompt's ids that the model would misread. It also gets the control tokens' ids.
    check_prompt: Callable[[Sequence[int], Mapping[str, int]], None] | None = None

    # The family's own values for a request's options, as a user would write them.
    option_defaults: Mapping[str, Any] = field(default_factory=dict)

    banned: tuple[str, ...] = ()  # never written; nor is the mask token
    stops: tuple[str, ...] = ()  # these end the decoding
    repeatable: str | None = None  # pads an answer, so the guard against repetition allows it
    text_ends_at: tuple[str, ...] = ()  # these end the text, while the decoding goes on
    hidden_from_text: tuple[str, ...] = ()
    think_switch: str | None = None  # follows a question, with {} for "think" or "no_think"

    pool_images: bool = False
    unpooled_release: str | None = None  # a word in the name of a release that does not pool
    frame_sampling: FrameSampling | None = None  # None: it takes no video

    def load_tokenizer(self, *folders: Path, template: str | None = None) -> Tokenizer | None:
        """Return the tokenizer in these folders, or `None` if none of them has a vocabulary.

        An earlier folder's files replace a later one's. `template` replaces any chat template.
        """
        if not any(has_vocabulary(folder, self.split_pattern) for folder in folders):
            return None
        return Tokenizer(
            folders,
            self.control_tokens,
            self.chat,
            self.split_pattern,
            self.first_image_id,
            template,
        )
