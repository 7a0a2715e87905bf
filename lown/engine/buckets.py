"""The few shapes that short forwards are padded to, so that a CUDA graph serves many of them."""

import numpy as np

from lown.decoding.tables import TableSizes
from lown.layers.batch import ForwardBatch

# On an H100, LLaDA-V's matrix products take the same time up to 128 rows, 16% more at 256, and
# from there grow with the rows. Past the last bucket the GPU takes far longer than the launches.
ROW_BUCKETS = (
    *(16, 32, 64, 128, 192, 256),
    *range(384, 1024 + 1, 128),
    *range(1280, 2048 + 1, 256),
    *range(2560, 4096 + 1, 512),
)
# Padding these two costs microseconds, so most requests and batches share one size.
_FEWEST_SPANS = 8
_SHORTEST_RESPONSE = 512


def power_of_two_from(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def bucket_for(batch: ForwardBatch[np.ndarray], sizes: TableSizes) -> TableSizes | None:
    """The padded sizes, or `None` for too many rows. There is a candidate for each padded row."""
    rows = next((rows for rows in ROW_BUCKETS if rows >= len(batch.token_ids)), None)
    if rows is None:
        return None
    return TableSizes(
        states=max(power_of_two_from(len(batch.key_starts)), _FEWEST_SPANS),
        length=max(power_of_two_from(sizes.length), _SHORTEST_RESPONSE),
        candidates=rows,
    )


def padded(
    batch: ForwardBatch[np.ndarray], bucket: TableSizes, spare_slot: int | None
) -> ForwardBatch[np.ndarray]:
    """Padding rows lie in no span, and write their keys to a slot that nothing reads."""
    rows = bucket.candidates
    spans = bucket.states
    cache_slots = batch.cache_slots
    if spare_slot is not None:
        cache_slots = _extended(cache_slots, rows, spare_slot)
    return ForwardBatch(
        token_ids=_extended(batch.token_ids, rows, 0),
        positions=_extended(batch.positions, rows, 0),
        cache_slots=cache_slots,
        query_offsets=_extended(batch.query_offsets, spans + 1, batch.query_offsets[-1]),
        key_starts=_extended(batch.key_starts, spans, 0),
        key_lengths=_extended(batch.key_lengths, spans, 0),
        logit_rows=_extended(batch.logit_rows, rows, 0),
        logit_offsets=_extended(batch.logit_offsets, spans + 1, batch.logit_offsets[-1]),
    )


def _extended(array: np.ndarray, length: int, filler: int) -> np.ndarray:
    longer = np.empty(length, np.int64)
    longer[: len(array)] = array
    longer[len(array) :] = filler
    return longer
