"""The forwards of several requests, end to end as one pass of the transformer takes them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from lown.decoding.policies import View
from lown.engine.arena import Arena
from lown.layers.batch import ForwardBatch


@dataclass(frozen=True)
class Forward:
    """One request's share of a pass. A row is a token's index in the request's view."""

    view: View
    block: int  # the block that holds the candidates
    start: int  # the rows from `start` to `stop` run, and the cache holds the others
    stop: int
    prompt_length: int
    response_length: int
    length: int  # the whole view's, with the response and the suffix
    closed_prefix: int  # this many leading rows attend only to one another (prefix-LM)
    token_ids: np.ndarray  # one for each row that runs
    positions: np.ndarray  # one for each row that runs
    visual_rows: np.ndarray  # the visual rows that run, which are always the prompt's last ones
    visual_embeddings: Tensor | None  # of those rows
    logit_rows: np.ndarray  # the row that predicts each candidate
    first_slot: int | None  # where the view's cache starts in the arena, if it has a cache
    is_probed: bool  # RedVTP reads this forward's attention

    @property
    def num_tokens(self) -> int:
        return self.stop - self.start

    @property
    def has_cache(self) -> bool:
        return self.first_slot is not None

    @property
    def is_short(self) -> bool:
        """Whether it runs from token ids alone, as TEXT-ONLY forwards and cached steps do."""
        return len(self.visual_rows) == 0

    @property
    def spans(self) -> list[tuple[int, int]]:
        """The numbers of queries and of keys, for each run of rows that attend to the same keys."""
        num_closed = self.closed_prefix - self.start
        if num_closed <= 0:
            return [(self.num_tokens, self.length)]
        return [(num_closed, self.closed_prefix), (self.num_tokens - num_closed, self.length)]


def num_uncached_tokens(forwards: Sequence[Forward]) -> int:
    return sum(forward.num_tokens for forward in forwards if not forward.has_cache)


def pack(forwards: Sequence[Forward], arena: Arena | None) -> ForwardBatch[np.ndarray]:
    """Return the forwards end to end. Give the arena only if the pass reads its keys there."""
    # A forward with no cache reads its own keys, or borrows slots if the pass uses the arena.
    uncached_tokens = num_uncached_tokens(forwards)
    next_free_key = arena.lend(uncached_tokens) if arena and uncached_tokens else 0
    query_offsets = [0]
    key_starts = []
    key_lengths = []
    cache_slots = [np.empty(0, np.int64)]
    logit_rows = []
    for forward in forwards:
        first_row = query_offsets[-1]
        if forward.first_slot is not None:
            first_key = forward.first_slot
        else:
            first_key = next_free_key
            next_free_key += forward.num_tokens
        if arena:
            cache_slots.append(np.arange(first_key + forward.start, first_key + forward.stop))
        logit_rows.append(forward.logit_rows + (first_row - forward.start))
        for num_queries, num_keys in forward.spans:
            query_offsets.append(query_offsets[-1] + num_queries)
            key_starts.append(first_key)
            key_lengths.append(num_keys)
    all_logit_rows = np.concatenate(logit_rows)
    return ForwardBatch(
        token_ids=np.concatenate([forward.token_ids for forward in forwards]),
        positions=np.concatenate([forward.positions for forward in forwards]),
        cache_slots=np.concatenate(cache_slots),
        query_offsets=np.array(query_offsets, np.int64),
        key_starts=np.array(key_starts, np.int64),
        key_lengths=np.array(key_lengths, np.int64),
        logit_rows=all_logit_rows,
        logit_offsets=all_logit_rows.searchsorted(query_offsets),
    )


def visual_rows(forwards: Sequence[Forward]) -> np.ndarray | None:
    """Return the rows of the packed batch that take a picture's embeddings, if there are any."""
    rows = []
    first_row = 0
    for forward in forwards:
        if not forward.is_short:
            rows.append(forward.visual_rows + (first_row - forward.start))
        first_row += forward.num_tokens
    return np.concatenate(rows) if rows else None
