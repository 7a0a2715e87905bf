"""What the engine needs of a family's vision side: to size a visual, and to encode it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from lown.layers.linear import TensorSource
from lown.vision.pruning import Sensitivity
from lown.vision.sources import HeldImage, HeldVideo


class TokenLayout(Protocol):
    """How an encoder lays out one visual's tokens."""

    @property
    def tokens(self) -> int: ...

    def is_patch(self) -> np.ndarray:
        """For each token, false if it is a separator, which ZOO-Prune always keeps."""


@dataclass(frozen=True)
class Visual:
    """An image or a video at one placeholder. Its size is known at once; its pixels come later."""

    layout: TokenLayout
    # Reads and resizes, on any thread, and touches no device.
    read_tiles: Callable[[], list[Image.Image]]
    time_text: str | None = None  # only a video file has times


@dataclass(frozen=True)
class EncodedVisual:
    """A visual as the language model takes it."""

    embeddings: Tensor  # [tokens, width]
    scores: Tensor | None  # float32 [tokens]: ZOO-Prune's, if they were asked for
    flops: int  # of the matrix products after the tower, scoring excluded


class VisionEncoder(nn.Module, ABC):
    """A tower and its projector, with the preprocessing that they were trained with."""

    pool_images: bool = False
    unused_prefixes: tuple[str, ...] = ()  # of tensors that are stored, but never applied

    @abstractmethod
    def stored_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Each stored tensor's name, with the parameter that holds it."""

    def load(self, source: TensorSource, device: torch.device, dtype: torch.dtype) -> None:
        self.to(dtype).to_empty(device=device).requires_grad_(False).eval()
        for name, target in self.stored_tensors():
            source.copy_into(name, target)

    @abstractmethod
    def size_images(self, images: Sequence[HeldImage], mode: str | None) -> list[Visual]:
        """One request's images. `mode` is its `image_mode`."""

    def size_video(self, video: HeldVideo) -> Visual:
        raise ValueError("this model takes no video: pass frames as `images`")

    @abstractmethod
    def encode(
        self, visual: Visual, tiles: Sequence[Image.Image], sensitivity: Sensitivity | None = None
    ) -> EncodedVisual:
        """Takes what `visual.read_tiles` returned."""

    def sensitivity(self) -> Sensitivity:
        """ZOO-Prune's scorer, for one request."""
        raise ValueError("prune 'zoo' needs a projector, and this model has none: use 'redvtp'")
