"""Packs requests' due forwards into one pass of the transformer."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from lown.decoding import transfer
from lown.decoding.loop import decide
from lown.decoding.policies import View
from lown.decoding.tables import TableSizes
from lown.engine.job import ForwardPlan, Job
from lown.layers.attention import AttentionProbe, SpanAttention
from lown.layers.batch import ForwardBatch, uploaded_batch
from lown.models.loaded import LoadedModel


def group_into_passes(plans: Sequence[ForwardPlan]) -> list[list[ForwardPlan]]:
    """A pass reads all its keys from the arena, or all from its own rows."""
    cached = [plan for plan in plans if plan.job.cache]
    uncached = [plan for plan in plans if not plan.job.cache]
    return [group for group in (cached, uncached) if group]


def pack(plans: Sequence[ForwardPlan]) -> ForwardBatch[np.ndarray]:
    """The plans' rows end to end."""
    query_offsets, key_starts, key_lengths = [0], [], []
    cache_slots = [np.empty(0, np.int64)]
    logit_rows = []
    for plan in plans:
        first_row = query_offsets[-1]
        first_key = first_row
        if plan.job.cache:
            first_key = plan.job.cache.first_slot(plan.job.state.view)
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


class PackedForward:
    """One pass, as the loop's `Forward`. It takes one of `group_into_passes`' groups, or a part."""

    def __init__(self, parts: LoadedModel, plans: Sequence[ForwardPlan]) -> None:
        self.backend: str | None = parts.backend
        self.sizes = TableSizes.fitting([plan.job.state for plan in plans])
        self._parts = parts
        self._plans = plans
        self._arena = next((plan.job.cache.arena for plan in plans if plan.job.cache), None)
        self._batch = pack(plans)
        self._probes: dict[Job, AttentionProbe] = {}

        inputs = {**vars(self._batch), "banned": np.array(parts.banned_ids, np.int64)}
        visual_rows = []
        first_row = 0
        for plan in plans:
            if len(plan.visual_rows):
                visual_rows.append(plan.visual_rows + (first_row - plan.start))
            if plan.is_probed:
                self._probes[plan.job] = self._make_probe(plan, first_row)
            first_row += plan.rows
        if visual_rows:
            inputs["visual_rows"] = np.concatenate(visual_rows)
        self.inputs: transfer.Arrays = inputs

    def logits(self, uploaded: Mapping[str, Tensor]) -> Tensor:
        transformer = self._parts.transformer
        batch = uploaded_batch(uploaded)
        hidden = transformer.embed(batch.token_ids)
        if "visual_rows" in uploaded:
            visuals = [plan.visual_embeddings for plan in self._plans if len(plan.visual_rows)]
            hidden.index_copy_(0, uploaded["visual_rows"], torch.cat(visuals))
        attention = SpanAttention(self._batch)
        cache = self._arena.storage if self._arena else None
        states = transformer(hidden, batch, attention, cache, list(self._probes.values()))
        return transformer.logits(states)

    def run(self, arrays: transfer.Arrays, compute: transfer.Compute) -> np.ndarray:
        return transfer.run_eagerly(arrays, compute, self._parts.device)

    def commit(self) -> None:
        for plan in self._plans:
            probe = self._probes.get(plan.job)
            plan.job.commit(plan, probe.weights if probe else None)

    def _make_probe(self, plan: ForwardPlan, first_row: int) -> AttentionProbe:
        """A probed forward is its view's first, so all its rows run."""
        gen_length = plan.job.plan.settings.gen_length
        response_start = first_row + plan.prompt_length
        weights = torch.zeros(
            gen_length, plan.length, dtype=torch.float32, device=self._parts.device
        )
        return AttentionProbe(
            query_rows=slice(response_start, response_start + gen_length),
            key_rows=slice(first_row, first_row + plan.length),
            weights=weights,
        )


@torch.inference_mode()
def predict_view(parts: LoadedModel, job: Job, view: View) -> tuple[np.ndarray, np.ndarray]:
    """The candidates' tokens and log-confidences in one view. The state does not advance."""
    job.state.view = view
    tokens, log_confidence, _ = decide([job.state], PackedForward(parts, [job.plan_forward()]))
    return tokens, log_confidence
