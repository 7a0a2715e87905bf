"""The one iteration behind every policy, model and batch: forward, predict, select, advance."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol

import numpy as np
import torch
from torch import Tensor

from lown.decoding import transfer
from lown.decoding.sampling import SamplerBatch, sample, sampler_batch
from lown.decoding.state import State
from lown.decoding.tables import StateTables, TableSizes, state_tables
from lown.decoding.transfer import Arrays, Compute
from lown.layers.batch import Array
from lown_kernels import certify_and_select


@dataclass(frozen=True)
class IterationBatch(Generic[Array]):
    """All that one iteration uploads."""

    model: Any  # the forward's own `inputs`
    sampler: SamplerBatch[Array]
    tables: StateTables[Array]


class Forward(Protocol):
    """What the loop needs of a model: one pass that runs each state's next forward."""

    predict_backend: str | None
    selection_backend: str | None
    banned: Sequence[int]  # the ids that may not be chosen
    inputs: Any  # a dataclass of the arrays that `logits` needs on the device
    sizes: TableSizes

    def logits(self, inputs: Any) -> Tensor:
        """Return the logits of every state's candidates, end to end, from the uploaded `inputs`.

        The loop may overwrite them.
        """

    def run(self, arrays: Arrays, compute: Compute) -> np.ndarray:
        """Upload the arrays, compute, and read the result."""

    def commit(self) -> None:
        """Record that the forward has run. Until then a failure changes nothing."""


def iterate(states: Sequence[State], forward: Forward) -> None:
    """Run each state's due forward, and advance it."""
    started = time.perf_counter()
    tokens, log_confidence, unmask = decide(states, forward)
    start = 0
    for state in states:
        own = slice(start, start + len(state.candidates))
        state.advance(tokens[own], log_confidence[own], unmask[own])
        start = own.stop
    # The states share the time by the number of tokens that each ran.
    seconds_per_token = (time.perf_counter() - started) / sum(state.tokens_run for state in states)
    for state in states:
        state.cost.seconds += seconds_per_token * state.tokens_run


def decide(states: Sequence[State], forward: Forward) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each candidate's token, its log-confidence and whether to unmask it.

    This takes one upload to the device, and one read from it.
    """
    on_host = IterationBatch(
        model=forward.inputs,
        sampler=sampler_batch(states, forward.sizes.candidates, forward.banned),
        tables=state_tables(states, forward.sizes),
    )

    def compute(uploaded: Mapping[str, Tensor]) -> Tensor:
        batch: IterationBatch[Tensor] = transfer.rebuild(on_host, uploaded)
        logits = forward.logits(batch.model)
        tokens, log_confidence = sample(logits, batch.sampler, forward.predict_backend)
        unmask = _select(batch.tables, tokens, log_confidence, forward.selection_backend)
        # One int64 tensor holds all three, the confidences as their bits.
        return torch.stack([tokens, log_confidence.view(torch.int32), unmask])

    tokens, confidence_bits, unmask = forward.run(transfer.flatten(on_host), compute)
    forward.commit()
    return tokens, confidence_bits.astype(np.int32).view(np.float32), unmask != 0


def _select(
    tables: StateTables[Tensor], tokens: Tensor, log_confidence: Tensor, backend: str | None
) -> Tensor:
    """Return whether to unmask each candidate.

    The new predictions are the anchor of a fresh state, and the TEXT-ONLY tokens of any other.
    """
    fresh = tables.fresh[:, None]
    # Positions that are not candidates take the first prediction, which the selection ignores.
    new_tokens = tokens.take(tables.prediction_index)
    new_confidence = log_confidence.take(tables.prediction_index)
    decision = certify_and_select(
        text_tokens=torch.where(fresh, tables.text, new_tokens),
        anchor_tokens=torch.where(fresh, new_tokens, tables.anchor),
        anchor_confidence=torch.where(fresh, new_confidence, tables.confidence),
        response=tables.response,
        candidates=tables.candidates,
        k=tables.k,
        fresh=tables.fresh,
        whole_prefix=tables.whole_prefix,
        disagreement_first=tables.disagreement_first,
        also_top=tables.also_top,
        repeatable_token=tables.repeatable_token,
        accept=tables.accept,
        parallel=tables.parallel,
        take_last=tables.take_last,
        log=True,
        backend=backend,
    )
    return decision.unmask.take(tables.candidate_cells)
