"""A loaded checkpoint: everything that requests share, and nothing that a decode changes."""

from dataclasses import dataclass, field

import torch

from lown.layers.transformer import Transformer
from lown.models.family import Family
from lown.models.options import LoadOptions
from lown.text.tokenizer import Tokenizer
from lown.vision.encoder import VisionEncoder


@dataclass(frozen=True)
class LoadedModel:
    """The weights, the tokenizer and the checkpoint's own defaults. It is `Model.parts`."""

    family: Family
    transformer: Transformer
    vision: VisionEncoder
    tokenizer: Tokenizer | None
    token_ids: dict[str, int]  # each control token's id, by its name
    backend: str
    prompt_limit: int
    gen_length: int
    adapter: str | None = None  # a digest of the adapter's files
    image_tokenizer: str | None = None
    options: LoadOptions = field(default_factory=LoadOptions)  # as they were given to `lown.load`
    digest: str | None = None  # changes with any file that decides the answers

    @property
    def device(self) -> torch.device:
        return self.transformer.head.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.transformer.head.weight.dtype

    @property
    def quantize(self) -> str | None:
        return self.transformer.config.quantize

    @property
    def mask_id(self) -> int:
        return self.token_ids[self.family.mask_token]

    @property
    def banned_ids(self) -> list[int]:
        return [self.mask_id, *self.ids_of(self.family.banned)]

    def backend_of(self, op: str) -> str:
        """Return the backend for an op of the step: the reference if its kernel failed."""
        has_failed = self.backend == "triton" and self.transformer.kernels.problems.get(op)
        return "reference" if has_failed else self.backend

    def ids_of(self, names: tuple[str, ...]) -> list[int]:
        return [self.token_ids[name] for name in names]
