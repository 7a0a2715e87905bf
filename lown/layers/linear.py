"""Layers that know which stored tensors they are made of, and load themselves from them."""

from collections.abc import Iterator, Sequence
from typing import ClassVar, Protocol

import torch
from torch import Tensor, nn

# With an odd number of rows, the head's matmul took an H100 3.4 to 7.2 times as long.
HEAD_ROW_MULTIPLE = 128


class TensorSource(Protocol):
    """Where weights come from, such as a checkpoint."""

    def copy_into(self, name: str, target: Tensor, first_row: int = 0) -> None:
        """Fill `target` with the named tensor's rows, from `first_row` on."""


class StoredLayer(nn.Module):
    """A layer whose weights are left unset until `load`, or a training program, fills them."""

    weight: Tensor

    def stored_tensors(self, names: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield each stored tensor's name, with the slice of this layer that holds it."""
        (name,) = names
        yield f"{name}.weight", self.weight.data

    def allocate(self, device: torch.device, dtype: torch.dtype) -> None:
        self.to(dtype).to_empty(device=device).requires_grad_(False)

    def load(
        self, source: TensorSource, names: Sequence[str], device: torch.device, dtype: torch.dtype
    ) -> None:
        self.allocate(device, dtype)
        for name, target in self.stored_tensors(names):
            source.copy_into(name, target)


class Weight(StoredLayer):
    """One stored tensor, such as a norm's scale or the embedding table."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))


class Linear(nn.Linear, StoredLayer):
    """One matmul for several stored layers that share their input, such as q, k and v.

    `output_sizes` gives the number of outputs of each.
    """

    recipe: ClassVar[str | None] = None  # how `quantize_rows` rounds its input, if it does

    def __init__(self, in_features: int, output_sizes: Sequence[int], bias: bool = False) -> None:
        super().__init__(in_features, sum(output_sizes), bias)
        self.output_sizes = tuple(output_sizes)

    def reset_parameters(self) -> None:
        """Leave the weights unset, in place of torch's random ones."""

    def stored_tensors(self, names: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        start = 0
        for name, size in zip(names, self.output_sizes, strict=True):
            yield f"{name}.weight", self.weight.data[start : start + size]
            if self.bias is not None:
                yield f"{name}.bias", self.bias.data[start : start + size]
            start += size


class Head(Linear):
    """The output layer. On a GPU its weight has extra rows of zeros, whose logits are cut off."""

    def __init__(self, hidden_size: int, vocab: int) -> None:
        super().__init__(hidden_size, [vocab])

    def allocate(self, device: torch.device, dtype: torch.dtype) -> None:
        padding = -self.out_features % HEAD_ROW_MULTIPLE if device.type == "cuda" else 0
        shape = (self.out_features + padding, self.in_features)
        weight = torch.empty(shape, device=device, dtype=dtype)
        weight[self.out_features :] = 0
        self.weight = nn.Parameter(weight, requires_grad=False)

    def forward(self, states: Tensor) -> Tensor:
        return super().forward(states)[..., : self.out_features]
