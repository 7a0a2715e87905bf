"""The few shapes that short forwards are padded to, so that a CUDA graph serves many of them."""

from dataclasses import dataclass

import numpy as np

from lown.decoding.tables import TableSizes
from lown.layers.batch import ForwardBatch
from lown.layers.trials import SHORTEST_RESPONSE
from lown_kernels import next_power_of_2

# On an H100, LLaDA-V's matrix products take the same time up to 128 rows. Past that, a bucket adds
# at most a twelfth. Past the last, the GPU outlasts the launches, and a graph saves nothing.
ROW_BUCKETS = (
    *(16, 32, 64, 128),
    *range(136, 192 + 1, 8),
    *range(208, 384 + 1, 16),
    *range(416, 512 + 1, 32),
)
# The head costs a row a thirteenth of what the layers do, so its rows can be padded further.
_CANDIDATE_BUCKETS = tuple(range(128, 512 + 1, 64))
# Padding the spans and the responses costs microseconds, so most batches share one size.
_FEWEST_SPANS = 8


def padded_length(length: int) -> int:
    """Return the length to pad responses to, so that few builds of the selection serve them all."""
    return max(next_power_of_2(length), SHORTEST_RESPONSE)


@dataclass(frozen=True)
class Bucket:
    """The padded sizes of a short pass."""

    rows: int
    tables: TableSizes


def bucket_for(batch: ForwardBatch[np.ndarray], sizes: TableSizes) -> Bucket | None:
    """Return the padded sizes, or `None` for too many rows."""
    rows = next((rows for rows in ROW_BUCKETS if rows >= len(batch.token_ids)), None)
    if rows is None:
        return None
    candidates = next(count for count in _CANDIDATE_BUCKETS if count >= sizes.candidates)
    tables = TableSizes(
        states=max(next_power_of_2(len(batch.key_starts)), _FEWEST_SPANS),
        length=padded_length(sizes.length),
        candidates=min(candidates, rows),
    )
    return Bucket(rows, tables)


def padded(
    batch: ForwardBatch[np.ndarray], bucket: Bucket, padding_slot: int | None
) -> ForwardBatch[np.ndarray]:
    """Padding rows lie in no span, and write their keys to a slot that nothing reads."""
    rows = bucket.rows
    spans = bucket.tables.states
    cache_slots = batch.cache_slots
    if padding_slot is not None:
        cache_slots = _extended(cache_slots, rows, padding_slot)
    return ForwardBatch(
        token_ids=_extended(batch.token_ids, rows, 0),
        positions=_extended(batch.positions, rows, 0),
        cache_slots=cache_slots,
        query_offsets=_extended(batch.query_offsets, spans + 1, batch.query_offsets[-1]),
        key_starts=_extended(batch.key_starts, spans, 0),
        key_lengths=_extended(batch.key_lengths, spans, 0),
        logit_rows=_extended(batch.logit_rows, bucket.tables.candidates, 0),
        logit_offsets=_extended(batch.logit_offsets, spans + 1, batch.logit_offsets[-1]),
    )


def _extended(array: np.ndarray, length: int, filler: int) -> np.ndarray:
    longer = np.empty(length, np.int64)
    longer[: len(array)] = array
    longer[len(array) :] = filler
    return longer
