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
def decoding_mode(parts: LoadedModel) -> Iterator[None]:
    """No gradients, and the model's own dtype, whatever the caller has switched on."""
    device_type = parts.device.type
    with torch.inference_mode(), ExitStack() as stack:
        if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


def group_into_passes(
    parts: LoadedModel, plans: Sequence[ForwardPlan], arena: Arena
) -> list[list[ForwardPlan]]:
    """A pass reads all its keys from the arena, or all from its own rows.

    With the `attend` kernel, short forwards also run apart from long ones, so that they fit a
    CUDA graph.
    """
    has_kernel = parts.transformer.kernels.attend is not None
    short = [plan for plan in plans if has_kernel and plan.is_short]
    others = [plan for plan in plans if not (has_kernel and plan.is_short)]
    # A second short pass would read all the weights again. Spare room in the arena avoids it.
    uncached_rows = _uncached_rows(short)
    if _has_cache(short) and uncached_rows and arena.has_free_range(uncached_rows):
        groups = [short, *_by_cache(others)]
    else:
        groups = [*_by_cache(short), *_by_cache(others)]
    return [group for group in groups if group]


def _by_cache(plans: Sequence[ForwardPlan]) -> list[list[ForwardPlan]]:
    cached = [plan for plan in plans if plan.job.cache]
    uncached = [plan for plan in plans if not plan.job.cache]
    return [cached, uncached]


def _has_cache(plans: Sequence[ForwardPlan]) -> bool:
    return any(plan.job.cache for plan in plans)


def _uncached_rows(plans: Sequence[ForwardPlan]) -> int:
    return sum(plan.rows for plan in plans if not plan.job.cache)


def pack(plans: Sequence[ForwardPlan], arena: Arena | None) -> ForwardBatch[np.ndarray]:
    """Return the plans' rows end to end. Give the arena only if the pass reads its keys there."""
    # A request with no cache keeps its keys in its own rows, or beside others in unused slots.
    uncached_rows = _uncached_rows(plans)
    next_free_key = arena.lend(uncached_rows) if arena and uncached_rows else 0
    query_offsets, key_starts, key_lengths = [0], [], []
    cache_slots = [np.empty(0, np.int64)]
    logit_rows = []
    for plan in plans:
        first_row = query_offsets[-1]
        if plan.job.cache:
            first_key = plan.job.cache.first_slot(plan.view)
        else:
            first_key = next_free_key
            next_free_key += plan.rows
        if arena:
            cache_slots.append(np.arange(first_key + plan.start, first_key + plan.stop))
        logit_rows.append(plan.logit_rows + (first_row - plan.start))
        for rows, keys in plan.spans:
            query_offsets.append(query_offsets[-1] + rows)
            key_starts.append(first_key)
            key_lengths.append(keys)
    all_logit_rows = np.concatenate(logit_rows)
    return ForwardBatch(
        token_ids=np.concatenate([plan.token_ids for plan in plans]),
        positions=np.concatenate([plan.positions for plan in plans]),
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
    """One pass, as the loop's `Forward`. It takes one of `group_into_passes`' groups, or a part."""

    def __init__(
        self,
        parts: LoadedModel,
        plans: Sequence[ForwardPlan],
        arena: Arena | None = None,
        graphs: StepGraphs | None = None,
    ) -> None:
        self.predict_backend: str | None = parts.backend_of("predict")
        self.selection_backend: str | None = parts.backend_of("certify_and_select")
        self.banned: Sequence[int] = parts.banned_ids
        self.sizes = TableSizes(
            states=len(plans),
            length=max(plan.job.settings.gen_length for plan in plans),
            candidates=sum(len(plan.logit_rows) for plan in plans),
        )
        if self.selection_backend == "triton":
            self.sizes = replace(self.sizes, length=buckets.padded_length(self.sizes.length))
        self._parts = parts
        self._plans = plans
        if not _has_cache(plans):
            arena = None
        self._batch = pack(plans, arena)
        self._is_short = all(plan.is_short for plan in plans)
        self._max_queries = max(plan.rows for plan in plans)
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
        for plan in plans:
            if len(plan.visual_rows):
                visual_rows.append(plan.visual_rows + (first_row - plan.start))
            if plan.is_probed:
                self._probes[plan.job] = self._make_probe(plan, first_row)
            first_row += plan.rows
        self.inputs = PassInputs(self._batch, np.concatenate(visual_rows) if visual_rows else None)

    def logits(self, inputs: PassInputs[Tensor]) -> Tensor:
        transformer = self._parts.transformer
        batch = inputs.batch
        hidden = transformer.embed(batch.token_ids)
        if inputs.visual_rows is not None:
            visuals = [plan.visual_embeddings for plan in self._plans if len(plan.visual_rows)]
            embeddings = visuals[0] if len(visuals) == 1 else torch.cat(visuals)
            hidden.index_copy_(0, inputs.visual_rows, embeddings)
        probes = list(self._probes.values())
        states = transformer(hidden, batch, self._attention(batch), self._cache, probes)
        return transformer.logits(states)

    def run(self, arrays: transfer.Arrays, compute: transfer.Compute) -> np.ndarray:
        if self._graphs is None:
            return transfer.run_eagerly(arrays, compute, self._parts.device)
        # The logits, and the most activations that a layer holds at once.
        config = self._parts.transformer.config
        values_a_row = config.vocab + 4 * config.ffn_width + 12 * config.width
        rows = next_power_of_2(len(self._batch.token_ids))
        pool_bytes = rows * values_a_row * self._parts.dtype.itemsize
        return self._graphs.run(arrays, compute, self._cache, pool_bytes)

    def commit(self) -> None:
        for plan in self._plans:
            probe = self._probes.get(plan.job)
            plan.job.commit(plan, probe.weights if probe else None)

    def _attention(self, batch: ForwardBatch[Tensor]) -> Attention:
        parts = self._parts
        attend = parts.transformer.kernels.attend
        if attend and (self._is_short or kernel_suits_long_forwards(parts.device, parts.dtype)):
            return KernelAttention(attend, batch, self._max_queries, self._is_short)
        return SpanAttention(self._batch)

    def _make_probe(self, plan: ForwardPlan, first_row: int) -> AttentionProbe:
        """A probed forward is its view's first, so all its rows run."""
        gen_length = plan.job.settings.gen_length
        response_start = first_row + plan.prompt_length
        weights = torch.zeros(
            gen_length, plan.length, dtype=torch.float32, device=self._parts.device
        )
        return AttentionProbe(
            query_rows=slice(response_start, response_start + gen_length),
            key_rows=slice(first_row, first_row + plan.length),
            weights=weights,
        )
