"""The SigLIP tower and the projector: tiles in, language-model features out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lown.errors import check_choice
from lown.layers.attention import TunedAttention
from lown.layers.linear import TensorSource
from lown.vision.encoder import EncodedVisual, ImageOptions, VisionEncoder, Visual
from lown.vision.pixels import normalise
from lown.vision.pruning import Sensitivity
from lown.vision.sources import HeldImage, HeldVideo
from lown.vision.tiling import Layout, Tiling

# Where LLaVA's checkpoints store the tower, and our other modules.
TOWER = "model.vision_tower.vision_tower.vision_model."
PROJECTOR = "model.mm_projector."
NEWLINE = "model.image_newline"
_OUTSIDE_TOWER = {
    "projector_in": PROJECTOR + "0",
    "projector_out": PROJECTOR + "2",
    "newline": NEWLINE,
}
SIGLIP_STATISTICS = ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))  # each channel's mean and deviation
_TILES_AT_ONCE = 8


@dataclass(frozen=True)
class TowerConfig:
    """The tower's sizes."""

    num_layers: int
    hidden_size: int
    num_heads: int
    intermediate_size: int
    tile_size: int
    patch_size: int
    activation: str = "gelu_pytorch_tanh"
    norm_eps: float = 1e-6
    skipped_layers: int = 0  # stored after the `layers` that run

    @property
    def side(self) -> int:
        """The number of patches along one side of a tile."""
        return self.tile_size // self.patch_size

    def untuned_attention(self) -> TunedAttention:
        # It is timed on a lone tile, and on the five of a small photograph.
        shapes = [(tiles, self.side**2) for tiles in (1, 5)]
        head_dim = self.hidden_size // self.num_heads
        return TunedAttention(self.num_layers, self.num_heads, self.num_heads, head_dim, shapes)


class SiglipEncoder(VisionEncoder):
    """SigLIP on square tiles, then a two-layer projector, as LLaVA-OneVision arranges them."""

    def __init__(
        self,
        config: TowerConfig,
        tiling: Tiling,
        language_hidden_size: int,
        device: str = "cpu",
        statistics: tuple[Sequence[float], Sequence[float]] = SIGLIP_STATISTICS,
    ) -> None:
        # The import is here so that `import lown` needs no transformers. It comes before the
        # device is set, since some modules compute as they are imported, and fail on "meta".
        from transformers.activations import ACT2CLS
        from transformers.models.siglip import modeling_siglip as siglip

        super().__init__()
        check_choice("vision_config.hidden_act", config.activation, ACT2CLS)
        self.config = config
        self.statistics = statistics
        self.tiling = tiling
        self.pool_images = tiling.pool_images
        sizes = {
            "hidden_size": config.hidden_size,
            "intermediate_size": config.intermediate_size,
            "num_hidden_layers": config.num_layers,
            "num_attention_heads": config.num_heads,
            "image_size": config.tile_size,
            "patch_size": config.patch_size,
            "hidden_act": config.activation,
            "layer_norm_eps": config.norm_eps,
        }
        siglip_config = siglip.SiglipVisionConfig(**sizes)
        siglip_config._attn_implementation = "eager"  # every version has it, and it is never called
        # These two classes, unlike the model that wraps them, keep their parameter names across
        # transformers versions, and leave out the final norm that these models never apply.
        with torch.device(device):
            self.embeddings = siglip.SiglipVisionEmbeddings(siglip_config)
            self.encoder = siglip.SiglipEncoder(siglip_config)
            self.projector_in = nn.Linear(config.hidden_size, language_hidden_size)
            self.projector_out = nn.Linear(language_hidden_size, language_hidden_size)
            # The separator that ends each row of a map. A flat layout has none.
            self.newline = nn.Parameter(torch.empty(0 if tiling.is_flat else language_hidden_size))
        self.attention = config.untuned_attention()

        skipped = range(config.num_layers, config.num_layers + config.skipped_layers)
        unused = ["post_layernorm.", "head.", *(f"encoder.layers.{index}." for index in skipped)]
        self.unused_prefixes = (NEWLINE, *(TOWER + name for name in unused))

    def stored_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name, weight in self.named_parameters():
            module, dot, rest = name.partition(".")
            stored_module = _OUTSIDE_TOWER.get(module, TOWER + module)
            if weight.numel():
                yield stored_module + dot + rest, weight.data

    def load(self, source: TensorSource, device: torch.device, dtype: torch.dtype) -> None:
        super().load(source, device, dtype)
        # No checkpoint stores this buffer.
        self.embeddings.position_ids = torch.arange(self.config.side**2, device=device)[None]

    def describe(self) -> str:
        tiling = self.tiling
        mode = tiling.single_image_mode
        if mode == "anyres" and tiling.max_map_tiles and not tiling.is_flat:
            mode += f"_max_{tiling.max_map_tiles}"
        details = [mode, f"tiles of {tiling.tile_size} pixels"]
        details.append("pooled" if tiling.pool_images else "not pooled")
        details.append("flat" if tiling.is_flat else "spatial_unpad")
        return f"{', '.join(details)}; {self.config.num_layers} layers of SigLIP"

    def size_images(self, images: Sequence[HeldImage], options: ImageOptions) -> list[Visual]:
        options.refuse_other_modes(("anyres", "pad"))
        options.refuse_pixel_limits()
        mode = options.mode
        if mode is None:
            mode = self.tiling.single_image_mode if len(images) == 1 else "pad"
        return [self._size_image(image, mode) for image in images]

    def _size_image(self, image: HeldImage, mode: str) -> Visual:
        tiling = self.tiling
        make_tiles = {
            "anyres": tiling.anyres_tiles,
            "pad": tiling.padded_tiles,
            "square": lambda picture: [tiling.squash(picture)],
        }[mode]
        layout = tiling.anyres_layout(*image.size) if mode == "anyres" else tiling.padded_layout()
        return Visual.of_image(image, layout, make_tiles, (tiling, mode))

    def size_video(self, video: HeldVideo) -> Visual:
        layout = self.tiling.video_layout(video.frames)
        return Visual(layout, partial(video.read, self.tiling.squash), video.time_text)

    def encode(
        self, visual: Visual, tiles: np.ndarray, sensitivity: Sensitivity | None = None
    ) -> EncodedVisual:
        layout = visual.layout
        assert isinstance(layout, Layout)
        projected, tile_scores = [], []
        for start in range(0, len(tiles), _TILES_AT_ONCE):
            pixels = normalise(
                tiles[start : start + _TILES_AT_ONCE], self.newline.device, *self.statistics
            )
            features = self.tower(pixels)
            projected.append(layout.pool(self.project(features)))
            if sensitivity:
                tile_scores.append(layout.pool(sensitivity(features)))
        embeddings = layout.arrange(torch.cat(projected), self.newline)

        scores = None
        if sensitivity:
            # Scores take the same pooling and cropping as the features that they belong to.
            separator_score = tile_scores[0].new_zeros(1)
            scores = layout.arrange(torch.cat(tile_scores), separator_score)[:, 0]
        patches = len(tiles) * self.config.side**2
        projector_weights = self.projector_in.weight.numel() + self.projector_out.weight.numel()
        return EncodedVisual(embeddings, scores, 2 * patches * projector_weights)

    def sensitivity(self) -> Sensitivity:
        return Sensitivity(self.projector_in, self.projector_out)

    def tower(self, pixels: Tensor) -> Tensor:
        """Return features [tiles, patches, hidden_size] for pixels [tiles, 3, size, size]."""
        hidden = self.embeddings(pixels.to(self.newline.dtype))
        # The layers are called from here, since their own `forward` lets torch pick the attention.
        for layer in self.encoder.layers:
            hidden = hidden + self._attend(layer.self_attn, layer.layer_norm1(hidden))
            hidden = hidden + layer.mlp(layer.layer_norm2(hidden))
        return hidden

    def _attend(self, projections: Any, normed: Tensor) -> Tensor:
        queries, keys, values = (
            projection(normed).unflatten(2, (self.config.num_heads, -1))
            for projection in (projections.q_proj, projections.k_proj, projections.v_proj)
        )
        return projections.out_proj(self.attention(queries, keys, values).flatten(2))

    def project(self, features: Tensor) -> Tensor:
        return self.projector_out(nn.functional.gelu(self.projector_in(features)))
