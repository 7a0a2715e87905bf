"""The definition of `attend`: torch's attention, once for each request."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

DenseAttention = Callable[[Tensor, Tensor, Tensor], Tensor]


def heads_first(rows: Tensor, kv_heads: int, group: int) -> Tensor:
    """[tokens, heads, head_dim] as a [group, kv_heads, tokens, head_dim] view.

    Query groups ride on the batch axis, over which every fused backend can broadcast the keys.
    """
    return rows.unflatten(1, (kv_heads, -1)).permute(2, 1, 0, 3).expand(group, -1, -1, -1)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    query_offsets: Sequence[int],
    key_starts: Sequence[int],
    key_lengths: Sequence[int],
    dense_attention: DenseAttention = scaled_dot_product_attention,
) -> Tensor:
    """Takes the offsets, starts and lengths on the host."""
    rows, heads, head_dim = queries.shape
    kv_heads = keys.shape[1]
    group = heads // kv_heads
    q, k, v = (heads_first(tensor, kv_heads, group) for tensor in (queries, keys, values))

    # The rows before the first request, and after the last, have no keys.
    offsets = [0, *query_offsets, rows]
    spans = zip(offsets[:-1], offsets[1:], [0, *key_starts, 0], [0, *key_lengths, 0], strict=True)
    outputs = []
    for begin, end, key_start, key_length in spans:
        if end == begin:
            continue
        if key_length == 0:
            outputs.append(queries.new_zeros(end - begin, kv_heads, group, head_dim))
            continue
        output = dense_attention(
            q.narrow(2, begin, end - begin),
            k.narrow(2, key_start, key_length),
            v.narrow(2, key_start, key_length),
        )
        outputs.append(output.permute(2, 1, 0, 3))
    joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    return joined.flatten(1, 2)
