"""Bidirectional attention over requests packed end to end."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

_PROBE_ROWS_AT_ONCE = 128
_backend_lock = threading.Lock()


@dataclass
class AttentionProbe:
    """Sums, over layers and heads, the attention that a few query rows pay to each key."""

    rows: slice
    weights: Tensor  # float32 [rows, keys]

    def add(self, queries: Tensor, keys: Tensor) -> None:
        """Take one layer's [group, kv_heads, tokens, head_dim] queries and keys."""
        scaled_keys = keys.float().transpose(-1, -2) * keys.shape[-1] ** -0.5
        chunks = queries[:, :, self.rows].split(_PROBE_ROWS_AT_ONCE, dim=2)
        for chunk, total in zip(chunks, self.weights.split(_PROBE_ROWS_AT_ONCE), strict=True):
            total += (chunk.float() @ scaled_keys).softmax(-1).sum((0, 1))


@dataclass
class Segment:
    """One request's rows in a packed forward. They never see another segment."""

    length: int
    # [layers, 2, tokens, kv_heads, head_dim]. The rows' keys and values are written at
    # `cache_start`, and the rows attend to the whole of it.
    cache: Tensor | None = None
    cache_start: int = 0
    # This many leading rows attend only to one another (prefix-LM).
    closed_prefix: int = 0
    probe: AttentionProbe | None = None


@contextmanager
def fused_attention_only(device: torch.device) -> Iterator[None]:
    """On CUDA, rule out the math backend (a dense map) and cuDNN (a new plan for each shape)."""
    if device.type != "cuda":
        yield
        return
    # The switch is process-wide, so overlapping threads would restore each other's setting.
    with _backend_lock, sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        yield


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    segments: Sequence[Segment],
    layer: int,
    only: tuple[Tensor, list[int]] | None = None,
) -> Tensor:
    """Attend within each segment: [tokens, heads, head_dim] in, [tokens, width] out.

    `only` limits the output to some rows, none of a closed prefix, and counts them by segment.
    """
    lengths = [segment.length for segment in segments]
    kv_heads, group = keys.shape[1], queries.shape[1] // keys.shape[1]

    def grouped(rows: Tensor, counts: list[int]) -> Sequence[Tensor]:
        # Query groups ride on the batch axis, which every fused backend can broadcast keys over.
        heads_first = rows.unflatten(1, (kv_heads, -1)).permute(2, 1, 0, 3)
        return heads_first.expand(group, -1, -1, -1).split_with_sizes(counts, 2)

    all_queries = grouped(queries, lengths)
    wanted = grouped(queries.index_select(0, only[0]), only[1]) if only else all_queries
    outputs = []
    for index, (segment, q, k, v) in enumerate(
        zip(segments, wanted, grouped(keys, lengths), grouped(values, lengths), strict=True)
    ):
        if segment.cache is not None:
            written = slice(segment.cache_start, segment.cache_start + segment.length)
            cached_keys, cached_values = segment.cache[layer].transpose(1, 2)
            cached_keys[:, written] = k[0]
            cached_values[:, written] = v[0]
            k, v = cached_keys.expand(group, -1, -1, -1), cached_values.expand(group, -1, -1, -1)
        if segment.probe is not None:
            segment.probe.add(all_queries[index], k)
        if (closed := segment.closed_prefix) and not only:
            prefix = q[:, :, :closed], k[:, :, :closed], v[:, :, :closed]
            outputs.append(scaled_dot_product_attention(*prefix).permute(2, 1, 0, 3))
            q = q[:, :, closed:]
        outputs.append(scaled_dot_product_attention(q, k, v).permute(2, 1, 0, 3))
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).flatten(1)
