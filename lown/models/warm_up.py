"""Tuning, building and checking a model's kernels, so that no request waits for the compiler."""

import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from torch import nn

from lown.layers.attention import TunedAttention
from lown.layers.fused import checked_kernels, warn_of_kernel
from lown.layers.transformer import Transformer
from lown_kernels import BackendError, tune_w8a8


@contextmanager
def preparing_kernels(
    transformer: Transformer, backend: str, device: torch.device, dtype: torch.dtype
) -> Iterator[None]:
    """Compile the kernels while the block reads the weights, then use those that pass a check.

    Until then an eight-bit layer rounds with the reference, which gives the same bits.
    """
    sizes = transformer.config.layer_sizes
    if backend != "triton":
        transformer.use_kernels(checked_kernels(backend, device, dtype, sizes))
        yield
        return

    # Tuning comes first, since its timings need an idle GPU and some memory.
    tune_attention_of(transformer, backend, device, dtype)
    tuning_problem = None
    if sizes.recipe == "w8a8":
        try:
            tune_w8a8(sizes.matrix_shapes, device, dtype)
        except BackendError as error:
            tuning_problem = str(error)
    with ThreadPoolExecutor(1, "lown-compiler") as compiler:
        checks = compiler.submit(checked_kernels, backend, device, dtype, sizes)
        yield
    kernels = checks.result()
    if tuning_problem and not kernels.problems["w8a8_matmul"]:
        warn_of_kernel("w8a8_matmul", tuning_problem)
        kernels = kernels.without("w8a8_matmul", tuning_problem)
    transformer.use_kernels(kernels)


def tune_attention_of(
    model: nn.Module, backend: str, device: torch.device, dtype: torch.dtype
) -> None:
    """Choose the attention of a language model or a tower, which needs no weights yet."""
    for module in model.modules():
        if backend == "triton" and isinstance(module, TunedAttention):
            try:
                module.tune(device, dtype)
            except BackendError as error:
                warnings.warn(f"lown is running without tuned attention: {error}", stacklevel=2)
