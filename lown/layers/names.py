"""Where a checkpoint stores each layer of the language model."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class LanguageNames:
    """A family's names for the language model's tensors, without `.weight` or `.bias`."""

    embedding: str
    norm: str
    head: str
    layer: str  # a prefix, with {} for the layer's number
    # For each layer of a block, the stored layers that are stacked to make it.
    block: Mapping[str, tuple[str, ...]]

    def in_block(self, index: int, layer: str) -> list[str]:
        """Return the full names of the stored layers that make one layer of a block."""
        return [f"{self.layer.format(index)}.{name}" for name in self.block[layer]]
