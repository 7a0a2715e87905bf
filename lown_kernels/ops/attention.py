"""`attend`, `attend_each` and `attend_batch`: checks, registration and dispatch."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lown_kernels.arguments import (
    ACTIVATIONS,
    FLOATS,
    INTEGERS,
    check_dtype,
    check_shape,
    check_tensor,
    integer,
    is_traced,
    library,
)
from lown_kernels.backends import (
    gpu_to_tune,
    resolve_backend,
    resolve_without_extension,
    triton_kernels,
)
from lown_kernels.choices import Choice
from lown_kernels.gradients import refusing_gradient, without_gradient
from lown_kernels.reference import attention as reference
from lown_kernels.sizes import MAX_HEAD_DIM

_BATCH_KERNELS = ("flash", "attend", "cudnn")


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    query_offsets: Tensor,
    key_starts: Tensor,
    key_lengths: Tensor,
    max_queries: int,
    backend: str | None = None,
) -> Tensor:
    """Return bidirectional attention for requests packed end to end, each over its own keys.

    On Triton this is one launch and at most a small merge, whatever the number of requests, and
    nothing is read back to the host. It has no gradient.

    Args:
        queries: [rows, heads, head_dim] in float32, float16 or bfloat16; head_dim up to 128.
        keys: [tokens, kv_heads, head_dim] in the same dtype: one layer of a `KVViews` arena, or
            any tensor of that shape. Each key head serves heads / kv_heads adjacent query heads.
        values: the same shape and dtype as `keys`.
        query_offsets: int64 or int32 [requests + 1], ascending. Request i has the rows from entry
            i up to entry i + 1, which may be none.
        key_starts: int64 or int32 [requests], each request's first token in `keys`.
        key_lengths: the same, the number of its tokens. It attends to all of them, with no mask.
        max_queries: at least the longest request's rows. It helps to size the grid.
        backend: "triton", "cpp" or "reference". By default the tensors' device chooses. The last
            two both run torch's attention once for each request, and read the ranges on the host.

    Returns:
        softmax(q k / sqrt(head_dim)) v, in the shape and dtype of `queries`. A row with no keys,
        or in no request, is zero. A range that leaves `keys` raises `ValueError`; on Triton,
        which cannot raise, its rows are NaN.

    Example:
        >>> queries = torch.zeros(3, 1, 16)  # two rows of one request, then one of another
        >>> values = torch.arange(6.0).view(6, 1, 1).expand(6, 1, 16)
        >>> offsets = torch.tensor([0, 2, 3])
        >>> starts, lengths = torch.tensor([0, 4]), torch.tensor([3, 2])
        >>> attend(queries, values, values, offsets, starts, lengths, 2)[:, 0, 0].tolist()
        [1.0, 1.0, 4.5]
    """
    tensors = (queries, keys, values, query_offsets, key_starts, key_lengths)
    if is_traced(queries):
        _check(*tensors)
        max_queries = integer("max_queries", max_queries, 0)
        attended = torch.ops.lown.attend(*(each.detach() for each in tensors), max_queries, backend)
    else:
        attended = _run(*tensors, max_queries, backend)
    return without_gradient("attend", attended, queries, keys, values)


def attend_each(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    query_offsets: Sequence[int],
    key_starts: Sequence[int],
    key_lengths: Sequence[int],
) -> Tensor:
    """Return what `attend` does, from one call of torch's fused attention for each request.

    The three ranges are lists on the host, so nothing is read back from a GPU. It suits long
    requests, takes heads of any width, and has a gradient.
    """
    _check_heads(queries, keys, values, widest_head=2**31)
    if not len(query_offsets) - 1 == len(key_starts) == len(key_lengths):
        raise ValueError("query_offsets must have one entry more than key_starts and key_lengths")
    _check_ranges(query_offsets, key_starts, key_lengths, len(queries), len(keys))
    if queries.numel() == 0:
        return _fake(queries)
    return reference.attend(queries, keys, values, query_offsets, key_starts, key_lengths)


def attend_batch(queries: Tensor, keys: Tensor, values: Tensor, kernel: str = "flash") -> Tensor:
    """Return bidirectional attention within each of some sequences of one length.

    Args:
        queries: [batch, tokens, heads, head_dim] in any float dtype, but not float64 for "attend".
        keys: [batch, tokens, kv_heads, head_dim], as for `attend`.
        values: the same shape and dtype as `keys`.
        kernel: a name from `tune_attention`. "flash" is FlashAttention, or torch's default where
            that cannot run. "cudnn" is cuDNN's, or "flash" where torch does not allow it. "attend"
            is the Triton kernel of `attend`, and has no gradient.

    Example:
        >>> values = torch.arange(4.0).view(2, 2, 1, 1)
        >>> attend_batch(torch.zeros_like(values), values, values).flatten().tolist()
        [0.5, 0.5, 2.5, 2.5]
    """
    if kernel not in _BATCH_KERNELS:
        raise ValueError(f"kernel must be one of {', '.join(_BATCH_KERNELS)}, not {kernel!r}")
    widest_head, dtypes = (MAX_HEAD_DIM, ACTIVATIONS) if kernel == "attend" else (2**31, FLOATS)
    for name, tensor in (("queries", queries), ("keys", keys), ("values", values)):
        check_tensor(name, tensor, dtypes)
        if tensor.dim() != 4 or tensor.shape[:2] != queries.shape[:2]:
            raise ValueError(
                f"{name} must be [batch, tokens, heads, head_dim], with one batch and one number "
                f"of tokens for all three, not {list(tensor.shape)}"
            )
    if queries.numel() == 0:
        return _fake(queries)
    _check_heads(queries[0], keys[0], values[0], widest_head, dtypes)
    if kernel == "attend":
        resolve_backend("triton", queries.device)
        attended = triton_kernels().launch_batch_attention(queries, keys, values)
        return without_gradient("attend", attended, queries, keys, values)
    if kernel == "cudnn" and reference.suits_cudnn(queries, keys, values):
        return reference.cudnn_attention(queries, keys, values)
    return reference.flash_attention(queries, keys, values)


def tune_attention(
    shapes: Sequence[tuple[int, int]],
    heads: int,
    kv_heads: int,
    head_dim: int,
    device: torch.device | str,
    dtype: torch.dtype = torch.float16,
    calls: int = 1,
) -> dict[int, Choice]:
    """Choose the fastest `kernel` of `attend_batch` on this GPU, among those that pass a check.

    The timings are kept on disk, so each card makes them once.

    Args:
        shapes: each (batch, tokens) to time.
        heads, kv_heads, head_dim: the model's sizes.
        device: the GPU.
        dtype: that of the queries, keys and values.
        calls: how many calls will share a shape. cuDNN's plan for it is counted once over them.

    Returns:
        For each shape's batch times tokens, a named tuple: the kernel's `name`, the `runner_up`,
        and its `speedup` over that. It is empty off a GPU, in float32, and for a toy's few heads.
    """
    shapes = [(integer("batch", size, 1), integer("tokens", tokens, 1)) for size, tokens in shapes]
    if len({batch * tokens for batch, tokens in shapes}) < len(shapes):
        raise ValueError(f"shapes must differ in batch times tokens, not {shapes}")
    heads = integer("heads", heads, 1)
    kv_heads = integer("kv_heads", kv_heads, 1)
    head_dim = integer("head_dim", head_dim, 1)
    calls = integer("calls", calls, 1)
    if heads % kv_heads:
        raise ValueError(f"kv_heads must divide {heads}, the number of heads, not {kv_heads}")
    check_dtype(dtype)
    gpu = gpu_to_tune(device)
    if gpu is None or not shapes:
        return {}
    kernels = triton_kernels()
    attention = kernels.Attention(tuple(shapes), heads, kv_heads, head_dim, dtype, gpu)
    return kernels.tune_attention(attention, calls)


def _check(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    query_offsets: Tensor,
    key_starts: Tensor,
    key_lengths: Tensor,
) -> None:
    """Refuse what a kernel could misread."""
    _check_heads(queries, keys, values, MAX_HEAD_DIM)
    check_tensor("query_offsets", query_offsets, INTEGERS, queries.device)
    check_tensor("key_starts", key_starts, INTEGERS, queries.device)
    check_tensor("key_lengths", key_lengths, INTEGERS, queries.device)
    if query_offsets.dim() != 1 or query_offsets.shape[0] == 0:
        raise ValueError(f"query_offsets must be [requests + 1], not {list(query_offsets.shape)}")
    requests = query_offsets.shape[0] - 1
    check_shape("key_starts", key_starts, [requests])
    check_shape("key_lengths", key_lengths, [requests])


def _check_heads(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    widest_head: int,
    dtypes: tuple[torch.dtype, ...] = ACTIVATIONS,
) -> None:
    check_tensor("queries", queries, dtypes)
    check_tensor("keys", keys, (queries.dtype,), queries.device)
    check_tensor("values", values, (queries.dtype,), queries.device)
    if queries.dim() != 3 or not 1 <= queries.shape[2] <= widest_head:
        raise ValueError(
            f"queries must be [rows, heads, head_dim] with head_dim from 1 to {widest_head}, not "
            f"{list(queries.shape)}"
        )
    _, heads, head_dim = queries.shape
    if keys.dim() != 3 or keys.shape[2] != head_dim or keys.shape[1] == 0 or heads % keys.shape[1]:
        raise ValueError(
            f"keys must be [tokens, kv_heads, {head_dim}] with kv_heads dividing {heads}, not "
            f"{list(keys.shape)}"
        )
    check_shape("values", values, keys.shape)


def _check_ranges(
    offsets: Sequence[int], starts: Sequence[int], lengths: Sequence[int], rows: int, tokens: int
) -> None:
    if any(end < begin for begin, end in itertools.pairwise([0, *offsets, rows])):
        raise ValueError(f"query_offsets must ascend from 0 to at most {rows}, the number of rows")
    for request, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        has_rows = offsets[request + 1] > offsets[request]
        if has_rows and length != 0 and not 0 <= start < start + length <= tokens:
            raise ValueError(
                f"key_starts and key_lengths give request {request} the {length} keys from "
                f"{start}, but there are {tokens}"
            )


def _run(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    query_offsets: Tensor,
    key_starts: Tensor,
    key_lengths: Tensor,
    max_queries: int,
    backend: str | None,
) -> Tensor:
    spans = (query_offsets, key_starts, key_lengths)
    _check(queries, keys, values, *spans)
    max_queries = integer("max_queries", max_queries, 0)
    backend = resolve_without_extension(backend, queries.device)
    if queries.numel() == 0:
        return _fake(queries)
    if backend == "triton":
        return triton_kernels().launch_attention(queries, keys, values, *spans, max_queries)
    offsets, starts, lengths = (span.tolist() for span in spans)
    _check_ranges(offsets, starts, lengths, len(queries), len(keys))
    with torch.no_grad():
        return reference.attend(queries, keys, values, offsets, starts, lengths).contiguous()


def _fake(queries: Tensor, *_: Any) -> Tensor:
    return queries.new_empty(queries.shape)


library.define(
    "attend(Tensor queries, Tensor keys, Tensor values, Tensor query_offsets, Tensor key_starts, "
    "Tensor key_lengths, SymInt max_queries, str? backend) -> Tensor"
)
library.impl("attend", refusing_gradient("attend", _run), "CompositeExplicitAutograd")
torch.library.register_fake("lown::attend", _fake, lib=library)
