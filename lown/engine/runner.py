"""One pass over a batch of sequences: pack, upload, forward, predict, select, read."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Generic

import numpy as np
import torch
from torch import Tensor

from lown.decoding import transfer
from lown.decoding.paths import PathBatch, path_batch, predict_candidates
from lown.decoding.sampling import SamplerBatch, sampler_batch
from lown.decoding.selection import StateTables, TableSizes, select, state_tables, unpack
from lown.engine import buckets
from lown.engine.arena import Arena
from lown.engine.graphs import StepGraphs
from lown.engine.packing import Forward, pack, visual_rows
from lown.engine.sequence import Output, Sequence
from lown.layers.attention import (
    UNCACHED_FORWARDS,
    Attention,
    AttentionProbe,
    CudnnAttention,
    KernelAttention,
    SpanAttention,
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


@dataclass(frozen=True)
class Pass:
    """What stays on the host of some forwards that run together."""

    forwards: list[Forward]
    batch: ForwardBatch[np.ndarray]
    sizes: TableSizes
    cache: Tensor | None  # the arena's tensor, if the pass reads its keys there
    probes: dict[int, AttentionProbe]  # by the index of the forward
    is_short: bool
    is_padded: bool  # to the shape of a CUDA graph


@dataclass(frozen=True)
class Inputs(Generic[Array]):
    """All that a pass uploads."""

    batch: ForwardBatch[Array]
    visual_rows: Array | None  # the rows that take a picture's embeddings
    sampler: SamplerBatch[Array]
    paths: PathBatch[Array] | None
    tables: StateTables[Array]


class Runner:
    """Runs passes, with one upload and one read each. It changes no sequence."""

    def __init__(self, loaded: LoadedModel, arena: Arena, graphs: StepGraphs | None = None) -> None:
        self.num_passes = 0
        self.num_forwards = {"full": 0, "text": 0}
        self._loaded = loaded
        self._arena = arena
        self._graphs = graphs
        self._banned = loaded.banned_ids

    def run(self, sequences: list[Sequence]) -> list[Output]:
        """Run the due forwards of a batch from the scheduler."""
        started = time.perf_counter()
        forwards = [sequence.forward for sequence in sequences]
        states = [sequence.state for sequence in sequences]
        # A request that is short of memory has none to spare for graphs.
        packed = self._pack(forwards, may_replay=not sequences[0].needs_to_be_alone)
        sizes = packed.sizes
        inputs = Inputs(
            batch=packed.batch,
            visual_rows=visual_rows(forwards),
            sampler=sampler_batch(states, sizes.candidates, self._banned),
            paths=path_batch(states, sizes.states, sizes.length, sizes.candidates),
            tables=state_tables(states, sizes),
        )
        if packed.is_padded:
            selected = self._run_as_graph(packed, inputs)
        else:
            uploaded = transfer.upload(inputs, self._loaded.device)
            selected = transfer.download(self._compute(packed, uploaded))

        self.num_passes += 1
        # The sequences share the time by the number of tokens that each ran.
        seconds = time.perf_counter() - started
        seconds_per_token = seconds / sum(forward.num_tokens for forward in forwards)
        outputs = []
        for index, prediction in enumerate(unpack(selected, states)):
            forward, probe = forwards[index], packed.probes.get(index)
            self.num_forwards[forward.view] += 1
            share = seconds_per_token * forward.num_tokens
            outputs.append(Output(prediction, share, probe.weights if probe else None))
        return outputs

    def logits(self, forward: Forward) -> Tensor:
        """Run one forward as far as its candidates' logits."""
        packed = self._pack([forward], may_replay=False)
        on_host = {"batch": packed.batch, "visual_rows": visual_rows([forward])}
        return self._logits(packed, **transfer.upload(on_host, self._loaded.device))

    def _pack(self, forwards: list[Forward], may_replay: bool) -> Pass:
        arena = self._arena if any(forward.has_cache for forward in forwards) else None
        batch = pack(forwards, arena)
        sizes = TableSizes(
            states=len(forwards),
            length=max(forward.response_length for forward in forwards),
            candidates=len(batch.logit_rows),
        )
        if self._loaded.backend_of("certify_and_select") == "triton":
            sizes = replace(sizes, length=buckets.padded_length(sizes.length))

        # A pass is padded even before its graph is captured, so that it rounds the same way.
        is_short = all(forward.is_short for forward in forwards)
        has_graphs = self._graphs is not None and self._graphs.problem is None
        bucket = (
            buckets.bucket_for(batch, sizes) if may_replay and has_graphs and is_short else None
        )
        if bucket:
            batch = buckets.padded(batch, bucket, arena.padding_slot if arena else None)
            sizes = bucket.tables
        cache = arena.storage if arena else None
        probes = self._probes(forwards)
        return Pass(forwards, batch, sizes, cache, probes, is_short, is_padded=bucket is not None)

    def _compute(self, packed: Pass, inputs: Inputs[Tensor]) -> Tensor:
        """Do all of a pass's work on the device, and return the one tensor that is read back."""
        loaded = self._loaded
        logits = self._logits(packed, inputs.batch, inputs.visual_rows)
        predicted = predict_candidates(logits, inputs.sampler, inputs.paths, loaded.backend_of)
        return select(inputs.tables, predicted, loaded.backend_of("certify_and_select"))

    def _logits(
        self, packed: Pass, batch: ForwardBatch[Tensor], visual_rows: Tensor | None
    ) -> Tensor:
        transformer = self._loaded.transformer
        hidden = transformer.embed(batch.token_ids)
        if visual_rows is not None:
            visuals = [
                forward.visual_embeddings
                for forward in packed.forwards
                if forward.visual_embeddings is not None
            ]
            embeddings = visuals[0] if len(visuals) == 1 else torch.cat(visuals)
            hidden.index_copy_(0, visual_rows, embeddings)
        attention = self._attention(packed, batch)
        hidden = transformer(hidden, batch, attention, packed.cache, list(packed.probes.values()))
        return transformer.logits(hidden)

    def _attention(self, packed: Pass, batch: ForwardBatch[Tensor]) -> Attention:
        transformer = self._loaded.transformer
        kernel = "attend"
        if not packed.is_short:
            shortest = min(forward.num_tokens for forward in packed.forwards)
            forwards = UNCACHED_FORWARDS if packed.cache is None else 1
            kernel = transformer.long_attention.kernel(shortest, forwards)
        attend = transformer.kernels.attend
        if attend and kernel == "attend":
            longest = max(forward.num_tokens for forward in packed.forwards)
            max_queries = len(packed.batch.token_ids) if packed.is_padded else longest
            return KernelAttention(attend, batch, max_queries, packed.is_short)
        if kernel == "cudnn":
            return CudnnAttention(packed.batch)
        return SpanAttention(packed.batch)

    def _run_as_graph(self, packed: Pass, inputs: Inputs[np.ndarray]) -> np.ndarray:
        """Return what `_compute` gives, from a CUDA graph once these shapes have one."""
        assert self._graphs is not None

        def compute(uploaded: Mapping[str, Tensor]) -> Tensor:
            return self._compute(packed, transfer.rebuild(inputs, uploaded))

        # A graph holds the cache's address, so it replays only while a tensor of the same shape is
        # there. Once the arena has moved, its old graphs are never looked up.
        cache = packed.cache
        cache_key = None if cache is None else (cache.data_ptr(), cache.shape)
        # The graphs' pool must hold the logits, and the most activations that a layer has at once.
        config = self._loaded.transformer.config
        values_per_token = (
            config.vocab_size + 4 * config.intermediate_size + 12 * config.hidden_size
        )
        num_tokens = next_power_of_2(len(packed.batch.token_ids))
        pool_bytes = num_tokens * values_per_token * self._loaded.dtype.itemsize
        return self._graphs.run(transfer.flatten(inputs), compute, (cache_key,), pool_bytes)

    def _probes(self, forwards: list[Forward]) -> dict[int, AttentionProbe]:
        """Return RedVTP's probes of the responses. All rows run in a forward that is probed."""
        probes = {}
        first_row = 0
        for index, forward in enumerate(forwards):
            if forward.is_probed:
                response_start = first_row + forward.prompt_length
                shape = (forward.response_length, forward.length)
                probes[index] = AttentionProbe(
                    query_rows=slice(response_start, response_start + forward.response_length),
                    key_rows=slice(first_row, first_row + forward.length),
                    weights=torch.zeros(shape, dtype=torch.float32, device=self._loaded.device),
                )
            first_row += forward.num_tokens
        return probes
