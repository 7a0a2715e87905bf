"""Bidirectional attention over the spans of a `ForwardBatch`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from lown.layers.batch import ForwardBatch
from lown_kernels import attend_each

_PROBE_ROWS_AT_ONCE = 128


class Attention(Protocol):
    """One forward's attention, which every layer calls."""

    is_short: bool  # the forward runs from token ids alone, and a CUDA graph may hold it

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, only_logit_rows: bool
    ) -> Tensor:
        """Return what the queries attend to. Every tensor is [tokens, heads, head_dim].

        The last layer passes only the queries of the logit rows.
        """


class SpanAttention:
    """torch's fused attention, called once for each span."""

    is_short = False

    def __init__(self, batch: ForwardBatch[np.ndarray]) -> None:
        self._query_offsets = batch.query_offsets.tolist()
        self._logit_offsets = batch.logit_offsets.tolist()
        self._key_starts = batch.key_starts.tolist()
        self._key_lengths = batch.key_lengths.tolist()

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, only_logit_rows: bool
    ) -> Tensor:
        offsets = self._logit_offsets if only_logit_rows else self._query_offsets
        return attend_each(queries, keys, values, offsets, self._key_starts, self._key_lengths)


class KernelAttention:
    """The `attend` kernel: one launch for all the spans, whose lengths it reads on the device."""

    def __init__(
        self,
        attend: Callable[..., Tensor],
        batch: ForwardBatch[Tensor],
        max_queries: int,
        is_short: bool,
    ) -> None:
        self.is_short = is_short
        self._attend = attend
        self._batch = batch
        self._max_queries = max_queries

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, only_logit_rows: bool
    ) -> Tensor:
        batch = self._batch
        offsets = batch.logit_offsets if only_logit_rows else batch.query_offsets
        return self._attend(
            queries, keys, values, offsets, batch.key_starts, batch.key_lengths, self._max_queries
        )


@dataclass(frozen=True)
class AttentionProbe:
    """Sums, over layers and heads, the attention that a few rows pay to their request's rows."""

    query_rows: slice
    key_rows: slice
    weights: Tensor  # float32 [query rows, key rows]

    def add(self, queries: Tensor, keys: Tensor) -> None:
        """Add one layer's attention, given the queries and keys of every row in the pass."""
        _, num_kv_heads, head_dim = keys.shape
        # Reshape to [group, num_kv_heads, rows, head_dim], so that a key head meets its queries.
        own_queries = queries[self.query_rows].unflatten(1, (num_kv_heads, -1)).permute(2, 1, 0, 3)
        scaled_keys = keys[self.key_rows].float().permute(1, 2, 0) * head_dim**-0.5
        chunks = own_queries.split(_PROBE_ROWS_AT_ONCE, dim=2)
        for chunk, total in zip(chunks, self.weights.split(_PROBE_ROWS_AT_ONCE), strict=True):
            total += (chunk.float() @ scaled_keys).softmax(-1).sum((0, 1))


def kernel_suits_long_forwards(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether `attend` is faster than torch's attention over thousands of rows.

    On an H100 it took 344 microseconds where FlashAttention took 558. No other card has been timed.
    """
    if device.type != "cuda" or torch.version.hip or dtype == torch.float32:
        return False
    return torch.cuda.get_device_capability(device) == (9, 0)
