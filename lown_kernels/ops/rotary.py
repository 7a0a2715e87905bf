"""`rotate_and_store`: checks, registration and dispatch."""

from typing import Any

import torch
from torch import Tensor

from lown_kernels.arguments import (
    ACTIVATIONS,
    check_shape,
    check_tensor,
    integer,
    is_traced,
    library,
)
from lown_kernels.backends import resolve_without_extension, triton_kernels
from lown_kernels.gradients import refuse_gradient, refusing_gradient, without_gradient
from lown_kernels.reference import rotary as reference


def rotate_and_store(
    heads: Tensor,
    rotary: Tensor,
    kv_heads: int,
    cache: Tensor | None = None,
    slots: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Apply rotary positions to the queries and keys, and write the keys and values to a cache.

    A head's first half is paired with its second, as in Llama. Only `cache` is overwritten. On
    Triton this is one launch. For a gradient, use the backend "reference".

    Args:
        heads: [..., query_heads + 2 * kv_heads, head_dim] in float32, float16 or bfloat16: the
            queries, then the keys, then the values, as one matmul gives them.
        rotary: [..., 2, 1, head_dim] in any of those dtypes. With a row's head_dim / 2 angles, it
            holds `cat([cos, cos])` and then `cat([-sin, sin])`.
        kv_heads: the number of key heads.
        cache: [2, tokens, kv_heads, head_dim] in the dtype of `heads`, with the keys first, such as
            one layer of a `KVViews` arena. Or `None`.
        slots: int64 [...], the token of the cache that each row goes to. One outside the cache
            raises `IndexError`. Triton, which cannot raise, stores nothing for it.
        backend: "triton", "cpp" or "reference". By default the tensors' device chooses.

    Returns:
        The rotated queries, the rotated keys, and the values, which are a view of `heads`.

    Example:
        >>> heads = torch.tensor([[[1.0, 0.0], [0.0, 2.0], [3.0, 4.0]]])
        >>> quarter_turn = torch.tensor([0.0, 0.0, -1.0, 1.0]).view(1, 2, 1, 2)
        >>> cache = torch.zeros(2, 3, 1, 2)
        >>> queries, _, _ = rotate_and_store(heads, quarter_turn, 1, cache, torch.tensor([2]))
        >>> queries.tolist(), cache[:, 2, 0].tolist()
        ([[[0.0, 1.0]]], [[-2.0, 0.0], [3.0, 4.0]])
    """
    # The reference stays plain PyTorch under a compiler, which can then fuse it.
    if backend == "reference" or not is_traced(heads):
        rotated = _run(heads, rotary, kv_heads, cache, slots, backend)
    else:
        _check(heads, rotary, kv_heads, cache, slots)
        _refuse_gradient_into_cache(heads, rotary, cache)
        tensors = (heads.detach(), rotary.detach())
        rotated = torch.ops.lown.rotate_and_store(*tensors, kv_heads, cache, slots, backend)
        rotated = without_gradient("rotate_and_store", rotated, heads, rotary)
    queries, keys = rotated.split_with_sizes([rotated.shape[-2] - kv_heads, kv_heads], -2)
    return queries, keys, heads.narrow(-2, rotated.shape[-2], kv_heads)


def _check(
    heads: Tensor, rotary: Tensor, kv_heads: int, cache: Tensor | None, slots: Tensor | None
) -> None:
    """Refuse what a kernel could misread."""
    check_tensor("heads", heads, ACTIVATIONS)
    if heads.dim() < 2 or heads.shape[-1] % 2 or heads.shape[-1] == 0:
        raise ValueError(f"heads must be [..., heads, an even head_dim], not {list(heads.shape)}")
    *leading, all_heads, head_dim = heads.shape
    integer("kv_heads", kv_heads, 1, (all_heads - 1) // 2)
    check_tensor("rotary", rotary, ACTIVATIONS, heads.device)
    check_shape("rotary", rotary, [*leading, 2, 1, head_dim])
    if cache is None:
        if slots is not None:
            raise ValueError("slots needs a cache")
        return
    check_tensor("cache", cache, (heads.dtype,), heads.device)
    if cache.dim() != 4 or cache.shape != (2, cache.shape[1], kv_heads, head_dim):
        raise ValueError(
            f"cache must be [2, tokens, {kv_heads}, {head_dim}], not {list(cache.shape)}"
        )
    if not cache[0].is_contiguous():
        raise ValueError("cache must have contiguous keys, and contiguous values")
    check_tensor("slots", slots, (torch.int64,), heads.device)
    assert slots is not None
    check_shape("slots", slots, leading)


def _refuse_gradient_into_cache(heads: Tensor, rotary: Tensor, cache: Tensor | None) -> None:
    """Raise before the write: autograd would not see it, and so no backward pass could raise."""
    if cache is not None:
        refuse_gradient("rotate_and_store with a cache", heads, rotary, cache)


def _run(
    heads: Tensor,
    rotary: Tensor,
    kv_heads: int,
    cache: Tensor | None,
    slots: Tensor | None,
    backend: str | None,
) -> Tensor:
    _check(heads, rotary, kv_heads, cache, slots)
    if resolve_without_extension(backend, heads.device) == "triton" and heads.numel():
        _refuse_gradient_into_cache(heads, rotary, cache)
        rotated = triton_kernels().rotate_and_store(heads, rotary, kv_heads, cache, slots)
        return without_gradient("rotate_and_store", rotated, heads, rotary)
    return reference.rotate_and_store(heads, rotary, kv_heads, cache, slots).contiguous()


def _fake(heads: Tensor, rotary: Tensor, kv_heads: int, *_: Any) -> Tensor:
    *leading, all_heads, head_dim = heads.shape
    return heads.new_empty((*leading, all_heads - kv_heads, head_dim))


library.define(
    "rotate_and_store(Tensor heads, Tensor rotary, int kv_heads, Tensor(a!)? cache, Tensor? slots, "
    "str? backend) -> Tensor"
)
library.impl(
    "rotate_and_store", refusing_gradient("rotate_and_store", _run), "CompositeExplicitAutograd"
)
torch.library.register_fake("lown::rotate_and_store", _fake, lib=library)
