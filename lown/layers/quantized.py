"""Layers that round their weights as they load: the base class, and int8 and int4.

torchao and bitsandbytes do the rounding for int8 and int4. Both multiply in the model's dtype.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from lown.layers.linear import Linear, TensorSource

# The libraries hold several float32 copies of what they round, so they get a few rows at a time.
_ELEMENTS_AT_ONCE = 2**22
_NF4_BLOCK = 64


class QuantizedLinear(Linear, ABC):
    """A `Linear` that rounds its rows as it reads them, so its dense matrix never exists.

    Once it is allocated, `weight` and `scales` each have one row for each output.
    """

    library: ClassVar[str | None] = None  # the package that it needs, from the extra `quantize`
    scales: Tensor

    @abstractmethod
    def empty_storage(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the weight and the scales, with no values yet."""

    @abstractmethod
    def round_rows(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Round some float32 rows of the matrix, and return their weight and their scales."""

    def allocate(self, device: torch.device, dtype: torch.dtype) -> None:
        weight, scales = self.empty_storage(device, dtype)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.scales = nn.Parameter(scales, requires_grad=False)
        if self.bias is not None:
            bias = torch.empty(self.out_features, device=device, dtype=dtype)
            self.bias = nn.Parameter(bias, requires_grad=False)

    def load(
        self, source: TensorSource, names: Sequence[str], device: torch.device, dtype: torch.dtype
    ) -> None:
        self.allocate(device, dtype)
        rows_at_once = max(_ELEMENTS_AT_ONCE // self.in_features, 1)
        first_output = 0
        for name, num_outputs in zip(names, self.output_sizes, strict=True):
            for first_row in range(0, num_outputs, rows_at_once):
                count = min(rows_at_once, num_outputs - first_row)
                rows = torch.empty(count, self.in_features, device=device, dtype=torch.float32)
                source.copy_into(f"{name}.weight", rows, first_row)
                start = first_output + first_row
                weight, scales = self.round_rows(rows)
                self.weight.data[start : start + count] = weight
                self.scales.data[start : start + count] = scales
            if self.bias is not None:
                source.copy_into(
                    f"{name}.bias", self.bias.data[first_output : first_output + num_outputs]
                )
            first_output += num_outputs


class Int8Linear(QuantizedLinear):
    """8-bit integer weights with a scale for each row. The matmul runs in the model's dtype."""

    library = "torchao"

    def empty_storage(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        weight = torch.empty(self.out_features, self.in_features, device=device, dtype=torch.int8)
        return weight, torch.empty(self.out_features, 1, device=device, dtype=dtype)

    def round_rows(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        from torchao.quantization import Int8Tensor, PerRow

        rounded = Int8Tensor.from_hp(rows, PerRow())
        return rounded.qdata, rounded.scale

    def forward(self, states: Tensor) -> Tensor:
        # torchao's own matmul scales afterwards. Its sums are then a thousand times larger, and
        # can overflow float16. So the weight is scaled first.
        return linear(states, self.weight * self.scales, self.bias)


class Int4Linear(QuantizedLinear):
    """4-bit NormalFloat (NF4) weights, two to a byte, with a scale for each block of 64."""

    library = "bitsandbytes"

    def __init__(self, in_features: int, output_sizes: Sequence[int], bias: bool = False) -> None:
        super().__init__(in_features, output_sizes, bias)
        # Columns of zeros fill a row's last block, so that each row can be rounded by itself.
        self._padding = -in_features % _NF4_BLOCK
        self._columns = in_features + self._padding

    def empty_storage(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        rows = self.out_features
        weight = torch.empty(rows, self._columns // 2, device=device, dtype=torch.uint8)
        scales = torch.empty(rows, self._columns // _NF4_BLOCK, device=device, dtype=torch.float32)
        return weight, scales

    def round_rows(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        from bitsandbytes.functional import quantize_4bit

        packed, state = quantize_4bit(self._padded(rows), blocksize=_NF4_BLOCK, quant_type="nf4")
        return packed.view(len(rows), -1), state.absmax.view(len(rows), -1)

    def load(
        self, source: TensorSource, names: Sequence[str], device: torch.device, dtype: torch.dtype
    ) -> None:
        from bitsandbytes.functional import QuantState, get_4bit_type

        super().load(source, names, device, dtype)
        self._state = QuantState(
            absmax=self.scales.data.view(-1),
            shape=torch.Size([self.out_features, self._columns]),
            code=get_4bit_type("nf4", device=device),
            blocksize=_NF4_BLOCK,
            quant_type="nf4",
            dtype=dtype,
        )

    def forward(self, states: Tensor) -> Tensor:
        from bitsandbytes import matmul_4bit

        return matmul_4bit(self._padded(states), self.weight, self._state, bias=self.bias)

    def _padded(self, rows: Tensor) -> Tensor:
        return pad(rows, (0, self._padding)) if self._padding else rows
