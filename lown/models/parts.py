"""A loaded checkpoint: everything that requests share, and nothing that a decode changes."""

from dataclasses import dataclass

import torch

from lown.models import special_tokens
from lown.models.family import Family
from lown.models.tokenizer import Tokenizer
from lown.models.transformer import Transformer
from lown.vision.encoder import VisionEncoder
from lown.vision.tiling import Tiling


@dataclass(frozen=True)
class Parts:
    family: Family
    transformer: Transformer
    vision: VisionEncoder
    tiling: Tiling
    tokenizer: Tokenizer | None
    token_ids: dict[str, int]  # of the control tokens, by name
    backend: str
    prompt_limit: int
    gen_length: int
    single_image_mode: str

    @property
    def device(self) -> torch.device:
        return self.transformer.head.device

    @property
    def dtype(self) -> torch.dtype:
        return self.transformer.head.dtype

    @property
    def mask_id(self) -> int:
        return self.token_ids[special_tokens.MASK]

    def ids_of(self, names: tuple[str, ...]) -> list[int]:
        return [self.token_ids[name] for name in names]
