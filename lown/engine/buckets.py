"""The few shapes that short forwards are padded to, so that a CUDA graph serves many of them."""

from dataclasses import dataclass

import numpy as np

from lown.decoding.selection import TableSizes
from lown.layers.batch import ForwardBatch
from lown.layers.trials import MIN_PADDED_LENGTH
from lown_kernels import next_power_of_2

# On an H100, LLaDA-V's matmuls take the same time for any number of tokens up to 128. Past
# that, padding adds at most a twelfth. Past the last bucket, the GPU takes longer than the launches
# do, so a graph would save nothing.
TOKEN_BUCKETS = (
    *(16, 32, 64, 128),
    *range(136, 192 + 1, 8),
    *range(208, 384 + 1, 16),
    *range(416, 512 + 1, 32),
)
# For each token, the head costs a thirteenth of what the layers do, so its buckets are coarser.
_CANDIDATE_BUCKETS = tuple(range(128, 512 + 1, 64))
# Padding the spans and the responses costs microseconds, so most batches share one size.
_MIN_SPANS = 8


def padded_length(length: int) -> int:
    """Return the length to pad responses to, so that few builds of the selection serve them all."""
    return max(next_power_of_2(length), MIN_PADDED_LENGTH)


@dataclass(frozen=True)
class Bucket:
    """The padded sizes of a short pass."""

    num_tokens: int
    tables: TableSizes


def bucket_for(batch: ForwardBatch[np.ndarray], sizes: TableSizes) -> Bucket | None:
    """Return the padded sizes, or `None` for too many tokens."""
    num_tokens = next((count for count in TOKEN_BUCKETS if count >= len(batch.token_ids)), None)
    if num_tokens is None:
        return None
    candidates = next(count for count in _CANDIDATE_BUCKETS if count >= sizes.candidates)
    tables = TableSizes(
        states=max(next_power_of_2(len(batch.key_starts)), _MIN_SPANS),
        length=padded_length(sizes.length),
        candidates=min(candidates, num_tokens),
    )
    return Bucket(num_tokens, tables)


def padded(
    batch: ForwardBatch[np.ndarray], bucket: Bucket, padding_slot: int | None
) -> ForwardBatch[np.ndarray]:
    """Return the batch at the bucket's sizes.

    The added tokens lie in no span. They write their keys to `padding_slot`, which nothing reads.
    """
    num_tokens = bucket.num_tokens
    num_spans = bucket.tables.states
    cache_slots = batch.cache_slots
    if padding_slot is not None:
        cache_slots = _extended(cache_slots, num_tokens, padding_slot)
    return ForwardBatch(
        token_ids=_extended(batch.token_ids, num_tokens, 0),
        positions=_extended(batch.positions, num_tokens, 0),
        cache_slots=cache_slots,
        query_offsets=_extended(batch.query_offsets, num_spans + 1, batch.query_offsets[-1]),
        key_starts=_extended(batch.key_starts, num_spans, 0),
        key_lengths=_extended(batch.key_lengths, num_spans, 0),
        logit_rows=_extended(batch.logit_rows, bucket.tables.candidates, 0),
        logit_offsets=_extended(batch.logit_offsets, num_spans + 1, batch.logit_offsets[-1]),
    )


def _extended(array: np.ndarray, length: int, filler: int) -> np.ndarray:
    longer = np.empty(length, np.int64)
    longer[: len(array)] = array
    longer[len(array) :] = filler
    return longer
