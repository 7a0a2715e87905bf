"""MAGVIT-v2's encoder, which turns a picture into codes in the language model's vocabulary."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention, silu

from lown.layers.transformer import Transformer
from lown.vision.encoder import EncodedVisual, GridLayout, ImageOptions, VisionEncoder, Visual
from lown.vision.pixels import Tile, normalise
from lown.vision.pruning import Sensitivity
from lown.vision.sources import HeldImage

IMAGE_SIDE = 512
NORM_GROUPS = 32
# If a strip would be longer than this when resized, only its centre is resized.
_LONGEST_RESIZED_STRIP = 64 * IMAGE_SIDE


@dataclass(frozen=True)
class MagvitConfig:
    """The encoder's sizes. The defaults are the released encoder's."""

    stem_width: int = 128
    widths: tuple[int, ...] = (128, 256, 256, 512, 512)  # one for each level
    blocks: tuple[int, ...] = (4, 3, 4, 3, 4)  # in each level
    bits: int = 13  # in one code

    @property
    def side(self) -> int:
        """The number of codes along an image's side. Every level but the last halves it."""
        return IMAGE_SIDE // 2 ** (len(self.widths) - 1)


def squash(image: Image.Image) -> Image.Image:
    return image.resize((IMAGE_SIDE, IMAGE_SIDE), Image.Resampling.BICUBIC)


def crop(image: Image.Image) -> Image.Image:
    """Resize the shorter side to fit, and then keep the central square."""
    shorter = min(image.size)
    width, height = (int(IMAGE_SIDE * side / shorter) for side in image.size)
    if max(width, height) > _LONGEST_RESIZED_STRIP:
        margin_x, margin_y = ((side - shorter) / 2 for side in image.size)
        centre = (margin_x, margin_y, margin_x + shorter, margin_y + shorter)
        return image.resize((IMAGE_SIDE, IMAGE_SIDE), Image.Resampling.BICUBIC, box=centre)
    left = round((width - IMAGE_SIDE) / 2)
    top = round((height - IMAGE_SIDE) / 2)
    resized = image.resize((width, height), Image.Resampling.BICUBIC)
    return resized.crop((left, top, left + IMAGE_SIDE, top + IMAGE_SIDE))


_RESIZERS = {"crop": crop, "squash": squash}


class Convolution(nn.Conv2d):
    """A convolution that never rounds to TF32, which cuDNN does by default."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        padding = kernel // 2 if stride == 1 else 0
        super().__init__(inputs, outputs, kernel, stride, padding)

    def forward(self, planes: Tensor) -> Tensor:
        # Unlike conv2d, this op takes allow_tf32. torch's own switch would affect every thread.
        return torch.ops.aten._convolution(
            planes,
            self.weight,
            self.bias,
            self.stride,
            self.padding,
            self.dilation,
            transposed=False,
            output_padding=self.output_padding,
            groups=1,
            benchmark=False,
            deterministic=True,
            cudnn_enabled=torch.backends.cudnn.enabled,
            allow_tf32=False,
        )


def _norm(width: int) -> nn.GroupNorm:
    return nn.GroupNorm(NORM_GROUPS, width, eps=1e-6)


class ResidualBlock(nn.Module):
    """Two 3x3 convolutions, added to the input."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1 = _norm(inputs)
        self.conv1 = Convolution(inputs, outputs, 3)
        self.norm2 = _norm(outputs)
        self.conv2 = Convolution(outputs, outputs, 3)
        self.nin_shortcut = nn.Identity() if inputs == outputs else Convolution(inputs, outputs, 1)

    def forward(self, planes: Tensor) -> Tensor:
        update = self.conv1(silu(self.norm1(planes)))
        update = self.conv2(silu(self.norm2(update)))
        return self.nin_shortcut(planes) + update


class AttentionBlock(nn.Module):
    """One head over all the cells, added to the input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = _norm(width)
        self.q = Convolution(width, width, 1)
        self.k = Convolution(width, width, 1)
        self.v = Convolution(width, width, 1)
        self.proj_out = Convolution(width, width, 1)

    def forward(self, planes: Tensor) -> Tensor:
        normed = self.norm(planes)
        queries, keys, values = (
            layer(normed).flatten(2).transpose(1, 2).contiguous()[:, None]
            for layer in (self.q, self.k, self.v)
        )
        attended = scaled_dot_product_attention(queries, keys, values)[:, 0]
        # Back to channels first: on channels-last planes, the CPU's GroupNorm is far less exact.
        return planes + self.proj_out(attended.transpose(1, 2).contiguous().view_as(planes))


class Downsample(nn.Module):
    """Halves each side, after a column of zeros on the right and a row of zeros below."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = Convolution(width, width, 3, stride=2)

    def forward(self, planes: Tensor) -> Tensor:
        return self.conv(pad(planes, (0, 1, 0, 1)))


class Level(nn.Module):
    """The blocks at one resolution."""

    def __init__(self, inputs: int, width: int, blocks: int, is_last: bool) -> None:
        super().__init__()
        later_blocks = [ResidualBlock(width, width) for _ in range(blocks - 1)]
        self.block = nn.Sequential(ResidualBlock(inputs, width), *later_blocks)
        self.downsample = nn.Identity() if is_last else Downsample(width)

    def forward(self, planes: Tensor) -> Tensor:
        return self.downsample(self.block(planes))


class Network(nn.Module):
    """Maps pixels to a value for each bit of each code. Its layers have the checkpoint's names."""

    def __init__(self, config: MagvitConfig) -> None:
        super().__init__()
        width = config.stem_width
        self.conv_in = Convolution(3, width, 3)
        self.down = nn.Sequential()
        for level, level_width in enumerate(config.widths):
            is_last = level == len(config.widths) - 1
            self.down.append(Level(width, level_width, config.blocks[level], is_last))
            width = level_width
        self.mid = nn.Sequential()
        self.mid.add_module("block_1", ResidualBlock(width, width))
        self.mid.add_module("attn_1", AttentionBlock(width))
        self.mid.add_module("block_2", ResidualBlock(width, width))
        self.norm_out = _norm(width)
        self.conv_out = Convolution(width, config.bits, 3)
        self.quant_conv = Convolution(config.bits, config.bits, 1)

    def forward(self, pixels: Tensor) -> Tensor:
        planes = self.mid(self.down(self.conv_in(pixels)))
        return self.quant_conv(self.conv_out(silu(self.norm_out(planes))))


class MagvitEncoder(VisionEncoder):
    """A picture's codes, embedded as any token is. It is built on the meta device."""

    # A value that rounding carries across zero flips a bit, and so gives another token altogether.
    fixed_dtype = torch.float32
    unused_prefixes = ("decoder.", "quantize.")
    _embed: Callable[[Tensor], Tensor]

    def __init__(self, config: MagvitConfig, first_image_id: int) -> None:
        super().__init__()
        self.config = config
        self.first_image_id = first_image_id
        with torch.device("meta"):
            self.encoder = Network(config)

    def stored_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name, weight in self.named_parameters():
            yield name, weight.data

    def describe(self) -> str:
        return f"a central square, as {self.config.side**2} codes of MAGVIT-v2"

    def connect(self, transformer: Transformer) -> None:
        codes = 2**self.config.bits
        rows = transformer.config.embedding_rows
        if self.first_image_id + codes > rows:
            raise ValueError(
                f"the image_tokenizer's {codes} codes, whose ids start at {self.first_image_id}, "
                f"do not fit the model's {rows} embeddings: the two do not belong together"
            )
        self._embed = transformer.embed

    def size_images(self, images: Sequence[HeldImage], options: ImageOptions) -> list[Visual]:
        options.refuse_other_modes(_RESIZERS)
        options.refuse_pixel_limits()
        if len(images) > 1:
            raise ValueError(f"this model takes one image a request, not {len(images)} images")
        if not images:
            return []
        mode = options.mode or "crop"
        resize = _RESIZERS[mode]
        grid = GridLayout(self.config.side, self.config.side)
        return [Visual.of_image(images[0], grid, lambda picture: [resize(picture)], mode)]

    def encode(
        self, visual: Visual, tiles: np.ndarray, sensitivity: Sensitivity | None = None
    ) -> EncodedVisual:
        token_ids = self.token_ids(self.latent(tiles[0]))
        return EncodedVisual(self._embed(token_ids), scores=None, flops=0)

    def latent(self, image: Tile) -> Tensor:
        """Return a resized image as float32 [cells, bits], with the cells row by row."""
        device = self.encoder.conv_in.weight.device
        with torch.autocast(device.type, enabled=False):
            return self.encoder(normalise([image], device))[0].flatten(1).T

    def token_ids(self, latent: Tensor) -> Tensor:
        """Return each cell's token id. A positive value sets its bit, and the first is highest."""
        places = torch.arange(self.config.bits - 1, -1, -1, device=latent.device)
        return ((latent > 0).long() << places).sum(1) + self.first_image_id
