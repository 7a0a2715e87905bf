"""What the tuner is offered for attention over long sequences."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lown_kernels.choices import Choice
from lown_kernels.gpu import tuner
from lown_kernels.gpu.attention import launch_batch_attention
from lown_kernels.gpu.launching import INTERPRETED
from lown_kernels.reference import attention as reference
from lown_kernels.sizes import MAX_HEAD_DIM

# Only a toy model is narrower, and its attention takes about as long as its launch.
_MIN_WIDTH_TO_TIME = 1024
_KERNELS = {
    "flash": reference.flash_attention,
    "attend": launch_batch_attention,
    "cudnn": reference.cudnn_attention,
}


@dataclass(frozen=True)
class Attention:
    """One model's attention, as a workload of the tuner. A size is a batch's number of rows."""

    shapes: tuple[tuple[int, int], ...]  # each is (sequences, tokens)
    num_heads: int
    num_kv_heads: int
    head_dim: int
    dtype: torch.dtype
    device: torch.device

    @property
    def name(self) -> str:
        return f"attention-{self.num_heads}x{self.num_kv_heads}x{self.head_dim}"

    @property
    def sizes(self) -> Sequence[int]:
        return tuple(batch * tokens for batch, tokens in self.shapes)

    def case(self, size: int) -> tuner.Case:
        # The three are views of one projection, as they are in a model.
        head_counts = [self.num_heads, self.num_kv_heads, self.num_kv_heads]
        shape = (*self.shapes[self.sizes.index(size)], sum(head_counts), self.head_dim)
        generator = torch.Generator(self.device).manual_seed(size)
        heads = torch.randn(shape, generator=generator, dtype=self.dtype, device=self.device)
        inputs = heads.split(head_counts, dim=2)
        inputs[0].mul_(3)  # so that few keys dominate, and a wrong one shows
        expected = _in_float32(*inputs)
        tolerance = 8 * torch.finfo(self.dtype).eps

        def is_right(result: Tensor) -> bool:
            return torch.allclose(result.float(), expected, rtol=tolerance, atol=tolerance)

        names = ["flash"]
        if self.head_dim <= MAX_HEAD_DIM and torch.cuda.get_device_capability(self.device)[0] >= 8:
            names.append("attend")
        shorter = [tensor[:, 1:] for tensor in inputs]  # for which cuDNN must plan again
        if reference.suits_cudnn(*inputs) and reference.suits_cudnn(*shorter):
            names.append("cudnn")
        runs = {name: functools.partial(_KERNELS[name], *inputs) for name in names}
        new_shape_runs = {"cudnn": functools.partial(_KERNELS["cudnn"], *shorter)}
        return tuner.Case(runs, is_right, new_shape_runs)


def tune_attention(attention: Attention, calls: int) -> dict[int, Choice]:
    """Return the choice at each size. In float32 there is none: no candidate is made for it."""
    is_wide = attention.num_heads * attention.head_dim >= _MIN_WIDTH_TO_TIME
    if INTERPRETED or attention.dtype == torch.float32 or not is_wide:
        return {}
    (by_size,) = tuner.tune("attention", [attention])
    return {size: timing.choose(calls) for size, timing in by_size.items()}


def _in_float32(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Return attention by its formula, since torch's own would be one of the candidates."""
    _, _, num_heads, head_dim = queries.shape
    group = num_heads // keys.shape[2]
    outputs = []
    for head in range(num_heads):  # one at a time, so that the scores take little memory
        own_keys, own_values = keys[:, :, head // group], values[:, :, head // group]
        scores = (queries[:, :, head].float() * head_dim**-0.5) @ own_keys.float().mT
        outputs.append(scores.softmax(-1) @ own_values.float())
    return torch.stack(outputs, dim=2)
