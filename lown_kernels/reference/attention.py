"""The definition of `attend`: torch's attention, once for each request."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention, can_use_flash_attention
from torch.nn.functional import scaled_dot_product_attention


def dense_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Return FlashAttention where it can run, and torch's default elsewhere.

    That default may be cuDNN, which makes a slow plan for every new shape. So FlashAttention is
    called by name: torch's own switch is shared by every thread.
    """
    # Only torch's own entry point pads a head to a multiple of 8.
    if q.is_cuda and q.shape[-1] % 8 == 0:
        parameters = SDPAParams(q, k, v, None, 0.0, False, False)
        if can_use_flash_attention(parameters):
            return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v)[0]
    return scaled_dot_product_attention(q, k, v)


def _heads_first(rows: Tensor, kv_heads: int, group: int) -> Tensor:
    """Return [tokens, heads, head_dim] as a [group, kv_heads, tokens, head_dim] view.

    Query groups ride on the batch axis, over which every fused backend can broadcast the keys.
    """
    if group == 1:  # the same view in fewer calls, which a small model on a CPU notices
        return rows.transpose(0, 1).unsqueeze(0)
    return rows.unflatten(1, (kv_heads, -1)).permute(2, 1, 0, 3).expand(group, -1, -1, -1)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    query_offsets: Sequence[int],
    key_starts: Sequence[int],
    key_lengths: Sequence[int],
) -> Tensor:
    """Return each request's attention. The offsets, starts and lengths are lists on the host."""
    rows, heads, head_dim = queries.shape
    kv_heads = keys.shape[1]
    group = heads // kv_heads
    q, k, v = (_heads_first(tensor, kv_heads, group) for tensor in (queries, keys, values))

    is_one_whole_span = len(key_lengths) == 1 and query_offsets[1] - query_offsets[0] == rows
    if is_one_whole_span and 0 < key_lengths[0] == keys.shape[0]:
        return dense_attention(q, k, v).permute(2, 1, 0, 3).flatten(1, 2)

    # The rows before the first request, and after the last, have no keys.
    offsets = [0, *query_offsets, rows]
    counts = [end - begin for begin, end in itertools.pairwise(offsets)]
    starts, lengths = [0, *key_starts, 0], [0, *key_lengths, 0]
    outputs = []
    for span, count in enumerate(counts):
        start, length = starts[span], lengths[span]
        if count and length:
            own_queries = q if count == rows else q.narrow(2, offsets[span], count)
            own = (own_queries, k.narrow(2, start, length), v.narrow(2, start, length))
            outputs.append(dense_attention(*own).permute(2, 1, 0, 3))
        elif count:
            outputs.append(queries.new_zeros(count, kv_heads, group, head_dim))
    joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    return joined.flatten(1, 2)


def flash_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Return `dense_attention` within each sequence of [batch, tokens, heads, head_dim]."""
    if queries.shape == keys.shape:
        return dense_attention(*_transposed(queries, keys, values)).transpose(1, 2)
    # Query groups take the batch axis, so the sequences go one at a time.
    batch, tokens = queries.shape[:2]
    offsets = range(0, (batch + 1) * tokens, tokens)
    packed = (queries.flatten(0, 1), keys.flatten(0, 1), values.flatten(0, 1))
    return attend(*packed, offsets, offsets[:-1], [tokens] * batch).unflatten(0, (batch, tokens))


def suits_cudnn(queries: Tensor, keys: Tensor, values: Tensor) -> bool:
    """Return whether torch lets cuDNN take these [batch, tokens, heads, head_dim]."""
    if not queries.is_cuda:
        return False
    has_groups = queries.shape != keys.shape
    parameters = SDPAParams(*_transposed(queries, keys, values), None, 0.0, False, has_groups)
    return can_use_cudnn_attention(parameters)


def cudnn_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Return what `flash_attention` does, from cuDNN, for inputs that suit it."""
    q, k, v = _transposed(queries, keys, values)
    needs_lse = q.requires_grad or k.requires_grad or v.requires_grad
    outputs = torch._scaled_dot_product_cudnn_attention(q, k, v, None, needs_lse)
    return outputs[0].transpose(1, 2)


def _transposed(queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return them as torch takes them: [batch, heads, tokens, head_dim]."""
    return queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2)
