"""Where each of our parameters is stored in a checkpoint."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor

from lown.layers.transformer import Transformer
from lown.vision.encoder import VisionEncoder

TOWER = "model.vision_tower.vision_tower.vision_model."
# Stored, but never applied.
UNUSED_PREFIXES = (TOWER + "post_layernorm.", TOWER + "head.")
_OUTSIDE_TOWER = {
    "projector_in": "model.mm_projector.0",
    "projector_out": "model.mm_projector.2",
    "newline": "model.image_newline",
}


@dataclass(frozen=True)
class LanguageNames:
    """A family's names for the language model's tensors, less `.weight`."""

    embedding: str
    norm: str
    head: str
    layer: str  # a prefix, with {} for the layer's number
    # For each parameter of a block, the stored tensors that are stacked to make it.
    block: Mapping[str, tuple[str, ...]]


def named_weights(
    transformer: Transformer, vision: VisionEncoder, names: LanguageNames
) -> Iterator[tuple[str, Tensor]]:
    """Yield each stored tensor's name with the rows of our parameters that hold it."""
    yield f"{names.embedding}.weight", transformer.embedding.data
    yield f"{names.norm}.weight", transformer.norm.data
    yield f"{names.head}.weight", transformer.head.data
    widths = transformer.config.widths
    fused_rows = {
        "qkv": [widths.width, widths.kv_width, widths.kv_width],
        "gate_up": [widths.ffn_width, widths.ffn_width],
    }
    for index, block in enumerate(transformer.blocks):
        for name, weight in block.named_parameters():
            parts = weight.data.split(fused_rows.get(name, len(weight)))
            for stored, part in zip(names.block[name], parts, strict=True):
                yield f"{names.layer.format(index)}.{stored}.weight", part
    for name, weight in vision.named_parameters():
        module, dot, rest = name.partition(".")
        yield _OUTSIDE_TOWER.get(module, TOWER + module) + dot + rest, weight.data
