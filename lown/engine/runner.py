"""Packs requests' due forwards into one pass of the transformer."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Generic

import numpy as np
import torch
from torch import Tensor

from lown.decoding import transfer
from lown.decoding.tables import TableSizes
from lown.engine import buckets
from lown.engine.arena import Arena
from lown.engine.graphs import StepGraphs
from lown.engine.job import ForwardPlan, Job
from lown.layers.attention import (
    Attention,
    AttentionProbe,
    KernelAttention,
    SpanAttention,
    kernel_suits_long_forwards,
)
from lown.layers.batch import Array, ForwardBatch
from lown.models.loaded import LoadedModel
from lown_kernels import next_power_of_2


@contextmanager
def decoding_mode(loaded: LoadedModel) -> Iterator[None]:
    """Turn off gradients and any autocast of the caller's, so that the model's own dtype holds."""
    device_type = loaded.device.type
    with torch.inference_mode(), ExitStack() as stack:
        if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


def group_into_passes(
    loaded: LoadedModel, forwards: Sequence[ForwardPlan], arena: Arena
) -> list[list[ForwardPlan]]:
    """Return groups of forwards that can each run as one pass.

    A pass reads all its keys from the arena, or all from its own tokens. With the `attend` kernel,
    short forwards also run apart from long ones, so that they fit a CUDA graph.
    """
    has_kernel = loaded.transformer.kernels.attend is not None
    short = [forward for forward in forwards if has_kernel and forward.is_short]
    others = [forward for forward in forwards if not (has_kernel and forward.is_short)]
    # A second short pass would read all the weights again. To avoid it, the forwards that have no
    # cache borrow free slots in the arena.
    uncached_tokens = _num_uncached_tokens(short)
    if _has_cache(short) and uncached_tokens and arena.has_free_range(uncached_tokens):
        groups = [short, *_by_cache(others)]
    else:
        groups = [*_by_cache(short), *_by_cache(others)]
    return [group for group in groups if group]


def _by_cache(forwards: Sequence[ForwardPlan]) -> list[list[ForwardPlan]]:
    cached = [forward for forward in forwards if forward.job.cache]
    uncached = [forward for forward in forwards if not forward.job.cache]
    return [cached, uncached]


def _has_cache(forwards: Sequence[ForwardPlan]) -> bool:
    return any(forward.job.cache for forward in forwards)


def _num_uncached_tokens(forwards: Sequence[ForwardPlan]) -> int:
    return sum(forward.num_tokens for forward in forwards if not forward.job.cache)


def pack(forwards: Sequence[ForwardPlan], arena: Arena | None) -> ForwardBatch[np.ndarray]:
    """Return the forwards end to end. Give the arena only if the pass reads its keys there."""
    # A forward with no cache reads its own keys, or borrows slots if the pass uses the arena.
    uncached_tokens = _num_uncached_tokens(forwards)
    next_free_key = arena.lend(uncached_tokens) if arena and uncached_tokens else 0
    query_offsets = [0]
    key_starts = []
    key_lengths = []
    cache_slots = [np.empty(0, np.int64)]
    logit_rows = []
    for forward in forwards:
        first_row = query_offsets[-1]
        if forward.job.cache:
            first_key = forward.job.cache.first_slot(forward.view)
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


@dataclass(frozen=True)
class PassInputs(Generic[Array]):
    """What a pass needs on the device."""

    batch: ForwardBatch[Array]
    visual_rows: Array | None  # the rows that take a picture's embeddings, in a long pass


class PackedForward:
    """One pass, as the loop's `Forward`. It takes a group of `group_into_passes`, or less."""

    def __init__(
        self,
        loaded: LoadedModel,
        forwards: Sequence[ForwardPlan],
        arena: Arena | None = None,
        graphs: StepGraphs | None = None,
    ) -> None:
        self.predict_backend: str | None = loaded.backend_of("predict")
        self.selection_backend: str | None = loaded.backend_of("certify_and_select")
        self.banned: Sequence[int] = loaded.banned_ids
        self.sizes = TableSizes(
            states=len(forwards),
            length=max(forward.job.plan.response_length for forward in forwards),
            candidates=sum(len(forward.logit_rows) for forward in forwards),
        )
        if self.selection_backend == "triton":
            self.sizes = replace(self.sizes, length=buckets.padded_length(self.sizes.length))
        self._loaded = loaded
        self._forwards = forwards
        if not _has_cache(forwards):
            arena = None
        self._batch = pack(forwards, arena)
        self._is_short = all(forward.is_short for forward in forwards)
        self._max_queries = max(forward.num_tokens for forward in forwards)
        self._probes: dict[Job, AttentionProbe] = {}
        self._cache = arena.storage if arena else None

        # A step is padded even before its graph is captured, so that it rounds the same way.
        self._graphs = None
        may_replay = graphs is not None and graphs.problem is None and self._is_short
        if may_replay and (bucket := buckets.bucket_for(self._batch, self.sizes)):
            self._graphs = graphs
            self._batch = buckets.padded(self._batch, bucket, arena.padding_slot if arena else None)
            self._max_queries = len(self._batch.token_ids)
            self.sizes = bucket.tables

        visual_rows = []
        first_row = 0
        for forward in forwards:
            if len(forward.visual_rows):
                visual_rows.append(forward.visual_rows + (first_row - forward.start))
            if forward.is_probed:
                self._probes[forward.job] = self._make_probe(forward, first_row)
            first_row += forward.num_tokens
        self.inputs = PassInputs(self._batch, np.concatenate(visual_rows) if visual_rows else None)

    def logits(self, inputs: PassInputs[Tensor]) -> Tensor:
        transformer = self._loaded.transformer
        batch = inputs.batch
        hidden = transformer.embed(batch.token_ids)
        if inputs.visual_rows is not None:
            visuals = [
                forward.visual_embeddings for forward in self._forwards if len(forward.visual_rows)
            ]
            embeddings = visuals[0] if len(visuals) == 1 else torch.cat(visuals)
            hidden.index_copy_(0, inputs.visual_rows, embeddings)
        probes = list(self._probes.values())
        states = transformer(hidden, batch, self._attention(batch), self._cache, probes)
        return transformer.logits(states)

    def run(self, arrays: transfer.Arrays, compute: transfer.Compute) -> np.ndarray:
        if self._graphs is None:
            return transfer.run_eagerly(arrays, compute, self._loaded.device)
        # The graphs' pool must hold the logits, and the most activations that a layer has at once.
        config = self._loaded.transformer.config
        values_per_token = config.vocab + 4 * config.ffn_width + 12 * config.width
        num_tokens = next_power_of_2(len(self._batch.token_ids))
        pool_bytes = num_tokens * values_per_token * self._loaded.dtype.itemsize
        return self._graphs.run(arrays, compute, self._cache, pool_bytes)

    def commit(self) -> None:
        for forward in self._forwards:
            probe = self._probes.get(forward.job)
            forward.job.commit(forward, probe.weights if probe else None)

    def _attention(self, batch: ForwardBatch[Tensor]) -> Attention:
        loaded = self._loaded
        attend = loaded.transformer.kernels.attend
        if attend and (self._is_short or kernel_suits_long_forwards(loaded.device, loaded.dtype)):
            return KernelAttention(attend, batch, self._max_queries, self._is_short)
        return SpanAttention(self._batch)

    def _make_probe(self, forward: ForwardPlan, first_row: int) -> AttentionProbe:
        """Return the probe of a forward's response. It is the view's first, so all its rows run."""
        response_length = forward.job.plan.response_length
        response_start = first_row + forward.prompt_length
        weights = torch.zeros(
            response_length, forward.length, dtype=torch.float32, device=self._loaded.device
        )
        return AttentionProbe(
            query_rows=slice(response_start, response_start + response_length),
            key_rows=slice(first_row, first_row + forward.length),
            weights=weights,
        )
