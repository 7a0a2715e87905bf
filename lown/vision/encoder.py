"""The SigLIP tower and the projector: tiles in, language-model features out."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn


@dataclass(frozen=True)
class TowerConfig:
    layers: int
    width: int
    heads: int
    ffn_width: int
    tile_size: int
    patch_size: int
    activation: str = "gelu_pytorch_tanh"
    norm_eps: float = 1e-6

    @property
    def side(self) -> int:
        """Patches along one side of a tile."""
        return self.tile_size // self.patch_size


def normalise(tiles: Sequence[Image.Image], device: torch.device) -> Tensor:
    """RGB tiles as float32 [tiles, 3, size, size], from -1 to 1."""
    pixels = torch.from_numpy(np.stack([np.asarray(tile) for tile in tiles]))
    pixels = pixels.to(device, non_blocking=True)
    return (pixels.permute(0, 3, 1, 2).contiguous().float() / 255 - 0.5) / 0.5


class VisionEncoder(nn.Module):
    def __init__(self, config: TowerConfig, language_width: int, device: str = "cpu") -> None:
        # Imported here so that `import lown` works beside any transformers, or none; and before
        # the device is set, since modules that compute as they load fail on "meta".
        from transformers.models.siglip import modeling_siglip as siglip

        super().__init__()
        self.config = config
        sizes = {
            "hidden_size": config.width,
            "intermediate_size": config.ffn_width,
            "num_hidden_layers": config.layers,
            "num_attention_heads": config.heads,
            "image_size": config.tile_size,
            "patch_size": config.patch_size,
            "hidden_act": config.activation,
            "layer_norm_eps": config.norm_eps,
        }
        siglip_config = siglip.SiglipVisionConfig(**sizes)
        siglip_config._attn_implementation = "sdpa"
        # These two classes, unlike the model that wraps them, keep their parameter names across
        # transformers versions, and leave out the final norm that these models never apply.
        with torch.device(device):
            self.embeddings = siglip.SiglipVisionEmbeddings(siglip_config)
            self.encoder = siglip.SiglipEncoder(siglip_config)
            self.projector_in = nn.Linear(config.width, language_width)
            self.projector_out = nn.Linear(language_width, language_width)
            self.newline = nn.Parameter(torch.empty(language_width))

    def make_position_ids(self) -> None:
        """Call once the weights are on their device: no checkpoint stores this buffer."""
        patches = torch.arange(self.config.side**2, device=self.newline.device)
        self.embeddings.position_ids = patches[None]

    def tower(self, pixels: Tensor) -> Tensor:
        """[tiles, 3, size, size] to [tiles, patches, tower width]."""
        return self.encoder(inputs_embeds=self.embeddings(pixels.to(self.newline.dtype)))[0]

    def project(self, features: Tensor) -> Tensor:
        return self.projector_out(nn.functional.gelu(self.projector_in(features)))

    def projector_flops(self, patches: int) -> int:
        return 2 * patches * (self.projector_in.weight.numel() + self.projector_out.weight.numel())
