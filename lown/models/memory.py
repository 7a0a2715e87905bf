"""The memory that a model will take, worked out from its shapes before any weight is read."""

import warnings
from dataclasses import replace

import torch
from torch import nn

from lown.devices import dtype_name, free_bytes
from lown.errors import OutOfMemoryError
from lown.layers.linear import StoredLayer
from lown.layers.precisions import device_problem
from lown.layers.transformer import Transformer, TransformerConfig
from lown.vision.encoder import VisionEncoder

_META = torch.device("meta")
# Past this size, the CPU's default of float32 draws a warning even where it fits.
_LARGE_BYTES = 16 * 10**9


def gigabytes(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e8 else f"{count / 1e6:.1f} MB"


def _parameter_bytes(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())


def weight_bytes(config: TransformerConfig, vision: VisionEncoder, dtype: torch.dtype) -> int:
    """Return the weights' size. The layers lay out their own storage, on the meta device."""
    transformer = Transformer.blank(replace(config, num_layers=1))
    for layer in transformer.modules():
        if isinstance(layer, StoredLayer):
            layer.allocate(_META, dtype)
    other_blocks = (config.num_layers - 1) * _parameter_bytes(transformer.blocks[0])
    vision_values = sum(parameter.numel() for parameter in vision.parameters())
    vision_bytes = vision_values * (vision.fixed_dtype or dtype).itemsize
    return _parameter_bytes(transformer) + other_blocks + vision_bytes


def forward_bytes(config: TransformerConfig, dtype: torch.dtype, rows: int, logit_rows: int) -> int:
    """Return the most that a forward holds at once, in a feed-forward layer or in the head."""
    # The three wide tensors are the gate, the up projection and their product. The narrow ones
    # are the residual stream, its norms, the queries, keys and values, and attention's output.
    in_layer = rows * (3 * config.intermediate_size + 10 * config.hidden_size) * dtype.itemsize
    if config.quantize in ("int8", "int4"):  # the largest matrix is made dense for its matmul
        in_layer += 2 * config.intermediate_size * config.hidden_size * dtype.itemsize
    in_head = (2 * rows * config.hidden_size + logit_rows * config.vocab_size) * dtype.itemsize
    return max(in_layer, in_head)


def check_weights_fit(
    name: str,
    config: TransformerConfig,
    vision: VisionEncoder,
    device: torch.device,
    dtype: torch.dtype,
    is_default_dtype: bool,
) -> None:
    """Raise if the weights cannot fit, before minutes of loading end in a killed process."""
    needed = weight_bytes(config, vision, dtype)
    free = free_bytes(device)
    fits = free is None or needed <= free
    if fits and not (is_default_dtype and dtype == torch.float32 and needed > _LARGE_BYTES):
        return

    half = torch.bfloat16 if dtype == torch.float32 else dtype
    others = []
    for quantize in (None, "w8a8", "int8", "int4"):
        size = weight_bytes(replace(config, quantize=quantize), vision, half)
        if size < needed and device_problem(quantize, device) is None:
            options = f"dtype={dtype_name(half)}" + (f" quantize={quantize}" if quantize else "")
            others.append(f"{gigabytes(size)} with {options}")
    takes = f"the weights of {name} take {gigabytes(needed)} in {dtype_name(dtype)}"
    if config.quantize:
        takes += f" with quantize={config.quantize}"
    advice = "no other dtype or quantize takes less"
    if others:
        advice = f"they would take {', '.join(others)}"
    if free is not None and not fits:
        raise OutOfMemoryError(
            f"out of memory: {takes}, and {device} has {gigabytes(free)} free; {advice}"
        )
    warnings.warn(f"{takes}, the default on {device}; {advice}", stacklevel=3)
