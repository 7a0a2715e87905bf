"""`W8A8Linear`: the int8 matmul, as a module for any model."""

import torch
from torch import Tensor, nn

from lown_kernels.arguments import ACTIVATIONS, check_tensor
from lown_kernels.ops.quantization import quantize_rows
from lown_kernels.ops.w8a8 import w8a8_matmul
from lown_kernels.recipes import RECIPES, Rows


class W8A8Linear(nn.Module):
    """Stands in for an `nn.Linear`, for inference, with int8 weights and int8 inputs.

    Make one with `from_linear`. The constructor makes one of zeros, for `load_state_dict` to fill.

    Example:
        >>> dense = nn.Linear(100, 30)
        >>> layer, rows = W8A8Linear.from_linear(dense), torch.randn(2, 5, 100)
        >>> bool((layer(rows) - dense(rows)).norm() < 0.02 * dense(rows).norm())
        True
    """

    weight: Tensor  # int8 [out_features, padded in_features]
    bias: Tensor | None
    scale_bits: Tensor
    _dtype_marker: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.out_features = out_features
        self.backend = backend
        shape = (out_features, RECIPES["w8a8"].padded_width(in_features))
        marker = torch.empty(0, device=device, dtype=dtype)
        self.register_buffer("weight", marker.new_zeros(shape, dtype=torch.int8))
        # The float32 scales are kept as integers, which `model.half()` leaves alone.
        self.register_buffer("scale_bits", marker.new_zeros(out_features, dtype=torch.int32))
        self.register_buffer("bias", marker.new_zeros(out_features) if bias else None)
        # This one does follow `model.half()`, and tells the dtype of a result for quantised rows.
        self.register_buffer("_dtype_marker", marker, persistent=False)

    @classmethod
    def from_linear(cls, linear: nn.Linear, backend: str | None = None) -> "W8A8Linear":
        """Return a quantised copy of the layer, on its device."""
        if not isinstance(linear, nn.Linear):
            raise ValueError(f"linear must be an nn.Linear, not {type(linear).__name__}")
        weight, has_bias = linear.weight, linear.bias is not None
        check_tensor("the layer's weight", weight, ACTIVATIONS)
        out_features, in_features = weight.shape
        values, scales = quantize_rows(weight.detach(), backend=backend)
        layer = cls(in_features, out_features, has_bias, weight.device, weight.dtype, backend)
        layer.weight = values
        layer.scale_bits = scales.view(torch.int32)
        if has_bias:
            layer.bias = linear.bias.detach().clone()
        return layer

    @property
    def scales(self) -> Tensor:
        """The float32 scale of each row of `weight`."""
        return self.scale_bits.view(torch.float32)

    def forward(self, rows: Rows) -> Tensor:
        """Take [..., in_features], or rows that `add_rms_norm` or `swiglu` has quantised."""
        dtype = self._dtype_marker.dtype
        if isinstance(rows, Tensor):
            # Padding would hide a width that is wrong by less than a group.
            if rows.shape[-1:] != (self.in_features,):
                raise ValueError(f"rows must be [..., {self.in_features}], not {list(rows.shape)}")
            dtype = rows.dtype
            rows = quantize_rows(rows, backend=self.backend)
        values, scales = rows
        return w8a8_matmul(values, scales, self.weight, self.scales, self.bias, dtype, self.backend)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"
