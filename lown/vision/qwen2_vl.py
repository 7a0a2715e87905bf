"""Qwen2-VL's tower and a projector: an image in its own proportions, a token for each square."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear

from lown.layers.attention import TunedAttention
from lown.vision.encoder import EncodedVisual, GridLayout, ImageOptions, VisionEncoder, Visual
from lown.vision.pixels import Tile, normalise
from lown.vision.pruning import Sensitivity
from lown.vision.resizing import resize
from lown.vision.sources import HeldImage

_MAX_ASPECT_RATIO = 200
_ROPE_THETA = 10000.0


@dataclass(frozen=True)
class Qwen2VLConfig:
    """The tower's sizes, under transformers' names. The defaults are the released tower's."""

    depth: int = 32
    embed_dim: int = 1280
    num_heads: int = 16
    mlp_ratio: int = 4
    hidden_size: int = 3584  # the width of its output
    patch_size: int = 14
    temporal_patch_size: int = 2  # frames in a patch; a still image fills them all
    spatial_merge_size: int = 2  # patches along the side of a token's square

    @property
    def token_side(self) -> int:
        """The side of a token's square, in pixels."""
        return self.patch_size * self.spatial_merge_size


@dataclass(frozen=True)
class Preprocessing:
    """The limits on an image's area, and the statistics of its channels (by default CLIP's)."""

    min_pixels: int = 3136
    max_pixels: int = 3211264
    mean: tuple[float, ...] = (0.48145466, 0.4578275, 0.40821073)
    std: tuple[float, ...] = (0.26862954, 0.26130258, 0.27577711)

    def with_limits(self, min_pixels: int | None, max_pixels: int | None) -> "Preprocessing":
        """Return it with a request's limits. A small `max_pixels` also lowers the usual minimum."""
        highest = max_pixels or self.max_pixels
        lowest = min_pixels or min(self.min_pixels, highest)
        if lowest > highest:
            raise ValueError(f"min_pixels ({lowest}) must be at most max_pixels ({highest})")
        return replace(self, min_pixels=lowest, max_pixels=highest)

    def grid(self, size: tuple[int, int], token_side: int) -> GridLayout:
        """Return the squares that an image becomes, by the model's own order of arithmetic."""
        width, height = size
        shorter, longer = sorted(size)
        if shorter < token_side:
            stretched = round(longer / shorter * token_side)
            width, height = (stretched, token_side) if height < width else (token_side, stretched)
        elif longer / shorter > _MAX_ASPECT_RATIO:
            raise ValueError(
                f"an image of {width}x{height} pixels is too narrow for this model, whose limit "
                f"is an aspect ratio of {_MAX_ASPECT_RATIO}: crop or pad it"
            )

        rows = round(height / token_side)
        columns = round(width / token_side)
        area = rows * columns * token_side**2
        if area > self.max_pixels:
            shrink = math.sqrt(height * width / self.max_pixels)
            rows = math.floor(height / shrink / token_side)
            columns = math.floor(width / shrink / token_side)
        elif area < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (height * width))
            rows = math.ceil(height * grow / token_side)
            columns = math.ceil(width * grow / token_side)
        if rows == 0 or columns == 0:
            raise ValueError(
                f"max_pixels ({self.max_pixels}) leaves an image of {size[0]}x{size[1]} pixels a "
                f"side of under {token_side}: raise max_pixels, or crop the image"
            )
        return GridLayout(rows, columns)


def _blank_tower(config: Qwen2VLConfig) -> Any:
    try:
        from transformers.models.qwen2_vl import configuration_qwen2_vl, modeling_qwen2_vl
    except ImportError as error:
        raise ValueError(
            "this model's Qwen2-VL tower needs transformers 4.45 or later: run "
            f"pip install 'transformers>=4.45' ({error})"
        ) from error
    tower_config = configuration_qwen2_vl.Qwen2VLVisionConfig(**asdict(config))
    tower_config._attn_implementation = "eager"  # every version has it, and it is never called
    with torch.device("meta"):
        return modeling_qwen2_vl.Qwen2VisionTransformerPretrainedModel(tower_config)


class Qwen2VLEncoder(VisionEncoder):
    """transformers' Qwen2-VL tower, then a two-layer projector. It is built on the meta device.

    The tower's layers are called from here. Its own `forward` builds a patches-by-patches mask in
    some versions, which takes gigabytes for a page, and waits for the device in others.
    """

    def __init__(
        self, config: Qwen2VLConfig, preprocessing: Preprocessing, language_hidden_size: int
    ) -> None:
        super().__init__()
        self.config = config
        self.preprocessing = preprocessing
        self.visual = _blank_tower(config)
        heads, head_dim = config.num_heads, config.embed_dim // config.num_heads
        self.attention = TunedAttention(config.depth, heads, heads, head_dim)
        self.projector_in = nn.Linear(config.hidden_size, language_hidden_size, device="meta")
        self.projector_out = nn.Linear(language_hidden_size, language_hidden_size, device="meta")

    def stored_tensors(self) -> Iterator[tuple[str, Tensor]]:
        modules = {
            "visual": self.visual,
            "projector.linear_1": self.projector_in,
            "projector.linear_2": self.projector_out,
        }
        for prefix, module in modules.items():
            for name, weight in module.named_parameters(prefix):
                yield name, weight.data

    def describe(self) -> str:
        side = self.config.token_side
        limits = f"{self.preprocessing.min_pixels} to {self.preprocessing.max_pixels} pixels"
        return f"its own proportions, from {limits}, with a token for each {side}x{side}"

    def size_images(self, images: Sequence[HeldImage], options: ImageOptions) -> list[Visual]:
        if options.mode is not None:
            raise ValueError(
                f"image_mode {options.mode!r} does not apply to this model, which keeps an image's "
                "proportions: use min_pixels and max_pixels"
            )
        preprocessing = self.preprocessing.with_limits(options.min_pixels, options.max_pixels)
        return [self._size_image(image, preprocessing) for image in images]

    def _size_image(self, image: HeldImage, preprocessing: Preprocessing) -> Visual:
        side = self.config.token_side
        grid = preprocessing.grid(image.size, side)
        size = (grid.columns * side, grid.rows * side)
        return Visual.of_image(image, grid, lambda picture: [resize(picture, size)], size)

    def encode(
        self, visual: Visual, tiles: np.ndarray, sensitivity: Sensitivity | None = None
    ) -> EncodedVisual:
        features = self.tower(self.normalise(tiles[0]))
        scores = sensitivity(features[None]).flatten() if sensitivity else None
        projector_weights = self.projector_in.weight.numel() + self.projector_out.weight.numel()
        return EncodedVisual(self.project(features), scores, 2 * len(features) * projector_weights)

    def sensitivity(self) -> Sensitivity:
        return Sensitivity(self.projector_in, self.projector_out)

    def normalise(self, image: Tile) -> Tensor:
        """Return a resized image as float32 [3, height, width]."""
        device = self.projector_in.weight.device
        return normalise([image], device, self.preprocessing.mean, self.preprocessing.std)[0]

    def patches(self, pixels: Tensor) -> Tensor:
        """Return a row for each patch of [3, height, width], as (channel, frame, y, x)."""
        config = self.config
        squares = self._by_token(pixels, config.patch_size)
        frames = squares[:, :, None].expand(-1, -1, config.temporal_patch_size, -1, -1)
        return frames.flatten(1)

    def tower(self, pixels: Tensor) -> Tensor:
        """Return features [tokens, the tower's output width] for pixels [3, height, width]."""
        # A convolution whose kernel covers the whole of its input is a linear layer.
        embedding = self.visual.patch_embed.proj.weight.flatten(1)
        hidden = linear(self.patches(pixels.to(embedding.dtype)), embedding)
        angles = self._angles(pixels)
        cos = angles.cos()
        sin = angles.sin()
        for block in self.visual.blocks:
            heads = block.attn.qkv(block.norm1(hidden)).unflatten(1, (3, self.config.num_heads, -1))
            queries, keys, values = heads.unbind(1)
            queries, keys = _rotate(queries, cos, sin), _rotate(keys, cos, sin)
            attended = self.attention(queries[None], keys[None], values[None])[0]
            hidden = hidden + block.attn.proj(attended.flatten(1))
            hidden = hidden + block.mlp(block.norm2(hidden))
        return self.visual.merger(hidden)

    def project(self, features: Tensor) -> Tensor:
        return self.projector_out(gelu(self.projector_in(features)))

    def _by_token(self, planes: Tensor, side: int) -> Tensor:
        """Return [channels, height, width] as [patches, channels, side, side], token by token.

        Tokens go row by row, and so do the patches within each token.
        """
        merge = self.config.spatial_merge_size
        channels, height, _ = planes.shape
        rows = height // (merge * side)
        split = planes.reshape(channels, rows, merge, side, -1, merge, side)
        return split.permute(1, 4, 2, 5, 0, 3, 6).flatten(0, 3)

    def _angles(self, pixels: Tensor) -> Tensor:
        """Return [patches, 1, head_dim / 2]: the angles of each patch's row, then its column."""
        config = self.config
        patch_ranges = [
            torch.arange(side // config.patch_size, device=pixels.device)
            for side in pixels.shape[1:]
        ]
        coordinates = torch.stack(torch.meshgrid(*patch_ranges, indexing="ij"))
        positions = self._by_token(coordinates, side=1).reshape(-1, 2, 1)
        count = config.embed_dim // config.num_heads // 4
        exponents = torch.arange(count, dtype=torch.float32, device=pixels.device) / count
        return (positions * (1.0 / _ROPE_THETA**exponents)).reshape(len(positions), 1, -1)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.float().chunk(2, dim=-1)
    rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
    return rotated.to(heads.dtype)
