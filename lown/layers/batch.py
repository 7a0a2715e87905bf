"""The input of one forward, as flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from torch import Tensor

Array = TypeVar("Array", np.ndarray, Tensor)


@dataclass(frozen=True)
class ForwardBatch(Generic[Array]):
    """Requests' tokens packed end to end, on the host or on the device. Every array is int64.

    A row is a token's index in the batch. A span is a run of rows that attend to one range of keys.
    A request is one span, or two if its prompt attends only to itself. Keys are counted in the
    cache's slots if the forward has a cache, and in its own rows if not.
    """

    token_ids: Array  # [rows]; 0 at a visual row
    positions: Array  # [rows]
    cache_slots: Array  # [rows]: where each row's key and value go; empty if there is no cache
    query_offsets: Array  # [spans + 1], in rows
    key_starts: Array  # [spans]
    key_lengths: Array  # [spans]
    logit_rows: Array  # the rows whose logits are wanted, ascending
    logit_offsets: Array  # [spans + 1], in entries of `logit_rows`


def whole_sequences(
    lengths: Sequence[int], positions: np.ndarray, logit_rows: np.ndarray
) -> ForwardBatch[np.ndarray]:
    """Return the batch of embedded sequences that each attend to all of their own tokens."""
    offsets = np.cumsum([0, *lengths])
    return ForwardBatch(
        token_ids=np.zeros_like(positions),
        positions=positions,
        cache_slots=np.empty(0, np.int64),
        query_offsets=offsets,
        key_starts=offsets[:-1],
        key_lengths=np.diff(offsets),
        logit_rows=logit_rows,
        logit_offsets=np.searchsorted(logit_rows, offsets),
    )
