"""Bidirectional attention over the spans of a `ForwardBatch`, and the choice of its kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from lown.layers.batch import ForwardBatch
from lown_kernels import attend_batch, attend_each, tune_attention

_PROBE_ROWS_AT_ONCE = 128
# The (batch, tokens) at which long sequences are timed. No tile divides these lengths.
_LONG_SEQUENCES = ((1, 777), (1, 1543), (1, 3097), (1, 6151))
# About how many FULL forwards of one length a request runs if it has no cache.
UNCACHED_FORWARDS = 12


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


class CudnnAttention(SpanAttention):
    """cuDNN's attention, called once for each span, where its plan will be used again."""

    def __init__(self, batch: ForwardBatch[np.ndarray]) -> None:
        super().__init__(batch)
        self._has_whole_sequences = np.array_equal(np.diff(batch.query_offsets), batch.key_lengths)

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, only_logit_rows: bool
    ) -> Tensor:
        # The number of logit rows changes at every step, and would need a new plan each time.
        if only_logit_rows or not self._has_whole_sequences:
            return super().__call__(queries, keys, values, only_logit_rows)
        outputs = []
        spans = zip(queries.split(self._key_lengths), self._key_starts, strict=True)
        for own_queries, start in spans:
            own = slice(start, start + len(own_queries))
            # A plan is looked up by strides too, so none may depend on the rest of the pass.
            sequence = (own_queries[None], keys[own][None], values[own][None])
            outputs.append(attend_batch(*sequence, "cudnn")[0])
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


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


class TunedAttention(nn.Module):
    """Which kernel a stack of layers takes for long sequences. Until it is tuned, "flash"."""

    def __init__(
        self,
        num_layers: int,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        timed_shapes: Sequence[tuple[int, int]] = _LONG_SEQUENCES,
    ) -> None:
        super().__init__()
        self._num_layers = num_layers
        self._sizes = (timed_shapes, num_heads, num_kv_heads, head_dim)
        # By a request's number of forwards, and then by rows.
        self.choices: dict[int, dict[int, Any]] = {1: {}, UNCACHED_FORWARDS: {}}

    def tune(self, device: torch.device, dtype: torch.dtype) -> None:
        self.choices = {
            forwards: tune_attention(*self._sizes, device, dtype, forwards * self._num_layers)
            for forwards in self.choices
        }

    def kernel(self, num_rows: int, forwards: int = 1) -> str:
        """Return the choice at the largest timed size that these rows reach, or else the first.

        Rounding down never credits cuDNN with more work than there is to repay its plan.
        """
        choices = self.choices[forwards]
        if not choices:
            return "flash"
        size = max((size for size in choices if size <= num_rows), default=min(choices))
        return choices[size].name

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attend within each sequence of [batch, tokens, heads, head_dim], as a tower does."""
        batch, tokens = queries.shape[:2]
        return attend_batch(queries, keys, values, self.kernel(batch * tokens))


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
