"""Linear layers with 8-bit and 4-bit weights. torchao and bitsandbytes do all the rounding."""

import importlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from lown.errors import check_choice, is_out_of_memory
from lown.layers.linear import Linear, TensorSource

# The libraries hold several float32 copies of what they round, so they get a few rows at a time.
_ELEMENTS_AT_ONCE = 2**22
_NF4_BLOCK = 64
_FLOAT8_CAPABILITY = (8, 9)
_FLOAT8_SIZE_MULTIPLE = 16
# A row of zeros would otherwise get a scale of zero, and become NaN.
_FLOAT8_SMALLEST_RANGE = 1e-12
# NF4, the coarsest, moves a product of normal values by about 0.1 of its norm.
_LARGEST_TRIAL_ERROR = 0.25
_TORCHAO_NOTICES = ("Failed to load", "Skipping import of cpp extensions", "is an Enum subclass")


class QuantizedLinear(Linear, ABC):
    """A `Linear` that rounds its rows as it reads them, so its dense matrix never exists.

    Once it is allocated, `weight` and `scales` each have one row for each output.
    """

    library: ClassVar[str]
    scales: Tensor

    @abstractmethod
    def empty_storage(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The weight and the scales, with no values yet."""

    @abstractmethod
    def round_rows(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Some float32 rows of the matrix, as the same rows of the weight and of the scales."""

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
        part_start = 0
        for name, part_rows in zip(names, self.parts, strict=True):
            for first_row in range(0, part_rows, rows_at_once):
                count = min(rows_at_once, part_rows - first_row)
                rows = torch.empty(count, self.in_features, device=device, dtype=torch.float32)
                source.copy_into(f"{name}.weight", rows, first_row)
                start = part_start + first_row
                weight, scales = self.round_rows(rows)
                self.weight.data[start : start + count] = weight
                self.scales.data[start : start + count] = scales
            if self.bias is not None:
                source.copy_into(f"{name}.bias", self.bias.data[part_start:][:part_rows])
            part_start += part_rows


class Int8Linear(QuantizedLinear):
    """8-bit integer weights with a scale for each row. The product runs in the model's dtype."""

    library = "torchao"

    def empty_storage(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        weight = torch.empty(self.out_features, self.in_features, device=device, dtype=torch.int8)
        return weight, torch.empty(self.out_features, 1, device=device, dtype=dtype)

    def round_rows(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        from torchao.quantization import Int8Tensor, PerRow

        rounded = Int8Tensor.from_hp(rows, PerRow())
        return rounded.qdata, rounded.scale

    def forward(self, states: Tensor) -> Tensor:
        # torchao scales after the product, whose sums are then a thousand times larger, and can
        # overflow float16.
        return linear(states, self.weight * self.scales, self.bias)


class Int4Linear(QuantizedLinear):
    """4-bit NormalFloat (NF4) weights, two to a byte, with a scale for each block of 64."""

    library = "bitsandbytes"

    def __init__(self, in_features: int, parts: Sequence[int], bias: bool = False) -> None:
        super().__init__(in_features, parts, bias)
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


class Float8Linear(QuantizedLinear):
    """A float8 product. Each row of the weight and of the input has its own scale.

    One scale for a whole input would make a request's answer depend on the others in its batch.
    """

    library = "torchao"

    def __init__(self, in_features: int, parts: Sequence[int], bias: bool = False) -> None:
        super().__init__(in_features, parts, bias)
        if in_features % _FLOAT8_SIZE_MULTIPLE or self.out_features % _FLOAT8_SIZE_MULTIPLE:
            raise ValueError(
                f"quantize 'fp8' needs sizes that are multiples of {_FLOAT8_SIZE_MULTIPLE}, and "
                f"this model has a matrix of {self.out_features} by {in_features}; use 'int8'"
            )

    def empty_storage(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        rows = self.out_features
        weight = torch.empty(rows, self.in_features, device=device, dtype=torch.float8_e4m3fn)
        return weight, torch.empty(rows, 1, device=device, dtype=torch.float32)

    def round_rows(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        from torchao.quantization import Float8Tensor
        from torchao.quantization.quantize_.common import KernelPreference

        rounded = Float8Tensor.from_hp(
            rows, hp_value_lb=_FLOAT8_SMALLEST_RANGE, kernel_preference=KernelPreference.TORCH
        )
        return rounded.qdata, rounded.scale

    def forward(self, states: Tensor) -> Tensor:
        # With a scale for each row, bfloat16 is the only result that every torch supports.
        rows, row_scales = self.round_rows(states.to(torch.bfloat16))
        product = torch._scaled_mm(
            rows, self.weight.t(), row_scales, self.scales.t(), out_dtype=torch.bfloat16
        )
        product = product.to(states.dtype)
        return product if self.bias is None else product + self.bias


QUANTIZED_LAYERS: dict[str, type[QuantizedLinear]] = {
    "int8": Int8Linear,
    "int4": Int4Linear,
    "fp8": Float8Linear,
}


def device_problem(quantize: str | None, device: torch.device) -> str | None:
    """Why the device cannot run this precision, or `None` if it can."""
    if quantize != "fp8":
        return None
    needed = "needs a GPU of compute capability 8.9 (sm_89) or later"
    if device.type != "cuda":
        return f"{needed}, and the device is {device.type}"
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < _FLOAT8_CAPABILITY:
        return f"{needed}, and {torch.cuda.get_device_name(device)} is sm_{major}{minor}"
    return None


def check_quantize(quantize: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Refuse a precision that cannot run here, by trying a small layer on the device."""
    layer_class = QUANTIZED_LAYERS[check_choice("quantize", quantize, QUANTIZED_LAYERS)]
    if problem := device_problem(quantize, device):
        raise ValueError(f"quantize {quantize!r} {problem}; use 'int8' or 'int4'")
    library = layer_class.library
    try:
        with quiet_torchao():
            importlib.import_module(library)
        error = _trial_error(layer_class, device, dtype)
    except Exception as failure:  # the libraries' and the driver's errors have no common base
        if is_out_of_memory(failure):
            raise
        cause = " ".join(str(failure).split())[:300]
        # torchao declares no torch, so pip will pair its newest with a torch that it cannot use.
        pin = " torchao==0.16.0" if torch.__version__ < "2.7" else ""
        raise ValueError(
            f"quantize {quantize!r} needs a {library} that runs on {device} with torch "
            f"{torch.__version__} ({cause}): pip install 'lown[quantize]'{pin}"
        ) from failure
    if not error <= _LARGEST_TRIAL_ERROR:  # NaN included
        raise ValueError(f"quantize {quantize!r}: {library} gave a wrong product on {device}")


@contextmanager
def quiet_torchao() -> Iterator[None]:
    """As it is imported, torchao logs notices about parts of it that we never use."""

    def is_of_use(record: logging.LogRecord) -> bool:
        return not any(words in str(record.msg) for words in _TORCHAO_NOTICES)

    loggers = [logging.getLogger("torchao"), logging.getLogger("torch.utils._pytree")]
    for logger in loggers:
        logger.addFilter(is_of_use)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_of_use)


class _TrialWeights:
    """A source that holds one matrix."""

    def __init__(self, matrix: Tensor) -> None:
        self._matrix = matrix

    def copy_into(self, name: str, target: Tensor, first_row: int = 0) -> None:
        target.copy_(self._matrix[first_row:][: len(target)])


def _trial_error(
    layer_class: type[QuantizedLinear], device: torch.device, dtype: torch.dtype
) -> float:
    """How far a small layer's product is from the dense one, as a share of its norm."""
    generator = torch.Generator().manual_seed(0)
    matrix = torch.randn(64, 128, generator=generator, dtype=torch.float32, device="cpu")
    states = torch.randn(16, 128, generator=generator, dtype=torch.float32, device="cpu")
    with torch.device("meta"):
        layer = layer_class(128, [64])
    layer.load(_TrialWeights(matrix), ["trial"], device, dtype)
    expected = linear(states, matrix)
    actual = layer(states.to(device, dtype)).cpu().float()
    return float((actual - expected).norm() / expected.norm())
