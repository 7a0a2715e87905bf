"""Layers whose matmuls run in eight bits, with a scale for each row of the weight and the input.

One scale for a whole input would make a request's answer depend on the others in its batch.
"""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from lown.layers.fused import REFERENCE_KERNELS
from lown.layers.quantized import QuantizedLinear
from lown.layers.trials import Rows
from lown_kernels import QuantizedRows, quantize_rows

_FLOAT8_SIZE_MULTIPLE = 16


class EightBitLinear(QuantizedLinear):
    """Rounds its weight and its input by one recipe of `quantize_rows`."""

    kernels = REFERENCE_KERNELS  # `Transformer.use_kernels` replaces these with the checked ones
    result_dtype: torch.dtype

    @abstractmethod
    def multiply(self, rows: QuantizedRows) -> Tensor:
        """Return the matmul of rounded rows and the weight, plus the bias."""

    def allocate(self, device: torch.device, dtype: torch.dtype) -> None:
        super().allocate(device, dtype)
        self.result_dtype = dtype

    def empty_storage(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        # Round an empty matrix, to learn the recipe's dtypes and its padded width.
        no_rows = torch.empty(0, self.in_features, dtype=torch.float32, device="cpu")
        values, scales = quantize_rows(no_rows, str(self.recipe), "reference")
        weight = values.new_empty(self.out_features, values.shape[1], device=device)
        return weight, scales.new_empty(self.out_features, device=device)

    def round_rows(self, rows: Tensor) -> QuantizedRows:
        return self.kernels.quantize_rows(rows, self.recipe)

    def forward(self, states: Rows) -> Tensor:
        # The norm and SwiGLU round their own results. Attention's result is rounded here.
        rounded = self.round_rows(states) if isinstance(states, Tensor) else states
        return self.multiply(rounded)


class RotatedInt8Linear(EightBitLinear):
    """Multiplies exactly in int8, after a rotation of both sides has spread their outliers."""

    recipe = "w8a8"

    def multiply(self, rows: QuantizedRows) -> Tensor:
        return self.kernels.w8a8_matmul(
            *rows, self.weight, self.scales, self.bias, self.result_dtype
        )


class Float8Linear(EightBitLinear):
    """Multiplies in float8, through torch."""

    recipe = "fp8"

    def __init__(self, in_features: int, output_sizes: Sequence[int], bias: bool = False) -> None:
        super().__init__(in_features, output_sizes, bias)
        if in_features % _FLOAT8_SIZE_MULTIPLE or self.out_features % _FLOAT8_SIZE_MULTIPLE:
            raise ValueError(
                f"quantize 'fp8' needs sizes that are multiples of {_FLOAT8_SIZE_MULTIPLE}, and "
                f"this model has a matrix of {self.out_features} by {in_features}; use 'w8a8'"
            )

    def multiply(self, rows: QuantizedRows) -> Tensor:
        # With a scale for each row, bfloat16 is the only result that every torch supports.
        result = torch._scaled_mm(
            rows.values,
            self.weight.t(),
            rows.scales[:, None],
            self.scales[None, :],
            out_dtype=torch.bfloat16,
        )
        result = result.to(self.result_dtype)
        return result if self.bias is None else result + self.bias
