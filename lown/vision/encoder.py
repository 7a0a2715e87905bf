"""What the engine needs of a family's vision side: to size a visual, and to encode it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from lown.layers.linear import TensorSource
from lown.layers.transformer import Transformer
from lown.vision.pruning import Sensitivity
from lown.vision.sources import HeldImage, HeldVideo


class TokenLayout(Protocol):
    """How an encoder lays out one visual's tokens."""

    @property
    def tokens(self) -> int: ...

    def is_patch(self) -> np.ndarray:
        """Return a flag for each token, false for a separator, which ZOO-Prune always keeps."""


@dataclass(frozen=True)
class GridLayout:
    """A token for each cell of a grid, row by row, with no separator."""

    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    def is_patch(self) -> np.ndarray:
        return np.ones(self.tokens, bool)


@dataclass(frozen=True)
class ImageOptions:
    """The options of a request that say how to resize its images. `None` is the model's own."""

    mode: str | None = None
    min_pixels: int | None = None
    max_pixels: int | None = None

    def refuse_other_modes(self, modes: Collection[str]) -> None:
        if self.mode is not None and self.mode not in modes:
            raise ValueError(
                f"image_mode {self.mode!r} does not apply to this model: use {' or '.join(modes)}"
            )

    def refuse_pixel_limits(self) -> None:
        if self.min_pixels is not None or self.max_pixels is not None:
            raise ValueError(
                "min_pixels and max_pixels do not apply to this model, which resizes images to "
                "squares of one size: use image_mode"
            )


@dataclass(frozen=True)
class Visual:
    """An image or a video at one placeholder. Its size is known at once; its pixels come later."""

    layout: TokenLayout
    # Reads and resizes, on any thread, and touches no device.
    read_tiles: Callable[[], list[Image.Image]]
    time_text: str | None = None  # only a video file has times
    # Returns all that decides the tiles, with no decoding. Without it, the tiles are hashed.
    identify: Callable[[], Hashable] | None = None
    source_pixels: int = 0  # an image's, before it is resized

    @classmethod
    def of_image(
        cls,
        image: HeldImage,
        layout: TokenLayout,
        make_tiles: Callable[[Image.Image], list[Image.Image]],
        resizing: Hashable,
    ) -> "Visual":
        """Return an image's visual. `resizing` stands for all that `make_tiles` depends on."""
        width, height = image.size
        return cls(
            layout,
            read_tiles=lambda: make_tiles(image.read()),
            identify=lambda: (image.digest(), resizing),
            source_pixels=width * height,
        )


@dataclass(frozen=True)
class EncodedVisual:
    """A visual as the language model takes it."""

    embeddings: Tensor  # [tokens, hidden_size]
    scores: Tensor | None  # float32 [tokens]: ZOO-Prune's, if they were asked for
    flops: int  # counts the matmuls after the tower, but not the scoring


class VisionEncoder(nn.Module, ABC):
    """A tower and its projector, with the preprocessing that they were trained with."""

    pool_images: bool = False
    fixed_dtype: torch.dtype | None = None  # if set, it is used whatever the model's dtype
    unused_prefixes: tuple[str, ...] = ()  # tensors under these are stored, but never applied

    @abstractmethod
    def stored_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each stored tensor's name, with the parameter that holds it."""

    def describe(self) -> str:
        """Return a few words on how an image becomes tokens, for `lown info`."""
        return type(self).__name__

    def connect(self, transformer: Transformer) -> None:
        """Take what the encoder needs of the language model, before either has its weights."""

    def load(self, source: TensorSource, device: torch.device, dtype: torch.dtype) -> None:
        self.to(self.fixed_dtype or dtype).to_empty(device=device).requires_grad_(False).eval()
        for name, target in self.stored_tensors():
            source.copy_into(name, target)

    @abstractmethod
    def size_images(self, images: Sequence[HeldImage], options: ImageOptions) -> list[Visual]:
        """Return the visuals of one request's images. Raises for an option that does not apply."""

    def size_video(self, video: HeldVideo) -> Visual:
        raise ValueError("this model takes no video: pass frames as `images`")

    @abstractmethod
    def encode(
        self, visual: Visual, tiles: np.ndarray, sensitivity: Sensitivity | None = None
    ) -> EncodedVisual:
        """Return the embeddings of the visual's tiles, as uint8 [tiles, height, width, 3]."""

    def sensitivity(self) -> Sensitivity:
        """Return ZOO-Prune's scorer, for one request."""
        raise ValueError("prune 'zoo' needs a projector, and this model has none: use 'redvtp'")
