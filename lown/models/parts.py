"""A loaded checkpoint: everything that requests share, and nothing that a decode changes."""

from dataclasses import dataclass

import torch

from lown.layers.transformer import Transformer, TransformerConfig
from lown.models.family import Family
from lown.text import special_tokens
from lown.text.tokenizer import Tokenizer
from lown.vision.encoder import TowerConfig, VisionEncoder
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


def blank_modules(
    language: TransformerConfig, tower: TowerConfig
) -> tuple[Transformer, VisionEncoder]:
    """Shapes alone, on the meta device: no memory is taken and nothing is initialised."""
    vision = VisionEncoder(tower, language.width, "meta")
    with torch.device("meta"):
        return Transformer(language), vision


def allocate(
    transformer: Transformer, vision: VisionEncoder, device: torch.device | str, dtype: torch.dtype
) -> None:
    """Give blank modules memory, ready for their weights to be copied in."""
    for module in (transformer, vision):
        module.to(dtype).to_empty(device=device).requires_grad_(False).eval()
    transformer.make_rotary_table()
    vision.make_position_ids()
