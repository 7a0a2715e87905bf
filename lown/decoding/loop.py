"""The one iteration behind every policy, model and batch: forward, predict, select, advance."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from lown.decoding import transfer
from lown.decoding.parallel import Parallel, parallel_counts
from lown.decoding.state import NO_TOKEN, State
from lown_kernels import certify_and_select, predict

Forward = Callable[[Mapping[str, Tensor]], Tensor]


class Runner(Protocol):
    """What the loop needs of a model."""

    device: torch.device
    backend: str | None
    banned: Tensor

    def pack(self, states: Sequence[State]) -> tuple[dict[str, np.ndarray], Forward]:
        """Prepare each state's due forward.

        Returns the indices that it needs on the device, and a function from those to the logits
        of every state's candidates, end to end.
        """


def iterate(states: Sequence[State], runner: Runner) -> None:
    """Run one forward for each unfinished state, and advance it."""
    started = time.perf_counter()
    tokens, log_confidence, batch = predict_candidates(states, runner, _tables(states))
    unmask = _select(batch, tokens, log_confidence, runner.backend)

    columns = transfer.download(tokens, log_confidence, unmask)
    start = 0
    for state in states:
        end = start + len(state.candidates)
        state.advance(*(column[start:end] for column in columns))
        start = end
    seconds_per_row = (time.perf_counter() - started) / sum(state.rows_run for state in states)
    for state in states:
        state.cost.seconds += seconds_per_row * state.rows_run


def predict_candidates(
    states: Sequence[State], runner: Runner, tables: Mapping[str, np.ndarray]
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """The due forwards' tokens and confidences, and `tables`, which share their one upload."""
    indices, forward = runner.pack(states)
    batch = transfer.upload({**indices, **tables, **_noise(states)}, runner.device)
    tokens, log_confidence = predict(
        forward(batch),
        banned=runner.banned,
        temperature=batch.get("temperature", 0.0),
        seed=batch.get("seed"),
        offset=batch.get("offset"),
        backend=runner.backend,
    )
    return tokens, log_confidence, batch


def _noise(states: Sequence[State]) -> dict[str, np.ndarray]:
    """Each candidate's own, so that a sample never depends on the batch."""
    settings = [state.settings for state in states]
    if not any(each.temperature for each in settings):
        return {}
    counts = [len(state.candidates) for state in states]
    return {
        "temperature": np.array([each.temperature for each in settings], np.float32).repeat(counts),
        "seed": np.array([each.seed or 0 for each in settings], np.int64).repeat(counts),
        "offset": np.concatenate([state.noise_offsets() for state in states]),
    }


def _tables(states: Sequence[State]) -> dict[str, np.ndarray]:
    """The states side by side, short rows padded with non-candidates."""
    settings = [state.settings for state in states]
    shape = (len(states), max(each.gen_length for each in settings))
    text, anchor, response = np.full((3, *shape), NO_TOKEN, np.int64)
    confidence, candidates = np.zeros(shape, np.float32), np.zeros(shape, bool)
    for row, state in enumerate(states):
        used = row, slice(len(state.response))
        text[used], anchor[used], response[used] = state.text, state.anchor, state.response
        confidence[used] = state.log_confidence
        candidates[row, state.candidates] = True
    repeatable = [NO_TOKEN if s.repeatable_token is None else s.repeatable_token for s in settings]
    tables: dict[str, np.ndarray] = {
        "text": text,
        "anchor": anchor,
        "confidence": confidence,
        "response": response,
        "candidates": candidates,
        "places": np.flatnonzero(candidates),
        "k": np.array([state.k for state in states], np.int64),
        "fresh": np.array([state.fresh for state in states]),
        "whole_prefix": np.array([each.policy.whole_prefix for each in settings]),
        "disagreement_first": np.array([each.policy.disagreement_first for each in settings]),
        "repeatable_token": np.array(repeatable, np.int64),
    }
    rules = [state.settings.parallel if state.view == "full" else None for state in states]
    if any(rules):
        tables["factor"] = np.array([(rule or Parallel()).factor for rule in rules], np.float32)
        tables["threshold"] = np.array(
            [(rule or Parallel()).threshold for rule in rules], np.float32
        )
        masks = [np.count_nonzero(state.response == state.settings.mask_id) for state in states]
        tables["masks"] = np.array(masks, np.int64)
    return tables


def _select(
    batch: Mapping[str, Tensor], tokens: Tensor, log_confidence: Tensor, backend: str | None
) -> Tensor:
    """Which candidates to unmask. Predictions replace a fresh row's anchor, else its text."""
    places, fresh = batch["places"], batch["fresh"][:, None]

    def updated(name: str, values: Tensor) -> Tensor:
        return batch[name].flatten().scatter(0, places, values).view_as(batch[name])

    text = torch.where(fresh, batch["text"], updated("text", tokens))
    anchor = torch.where(fresh, updated("anchor", tokens), batch["anchor"])
    confidence = torch.where(fresh, updated("confidence", log_confidence), batch["confidence"])
    also_top: Tensor | int = 0
    if "factor" in batch:
        also_top = parallel_counts(
            confidence, batch["candidates"], batch["factor"], batch["threshold"], batch["masks"]
        )
    decision = certify_and_select(
        text,
        anchor,
        confidence,
        batch["response"],
        batch["candidates"],
        batch["k"],
        fresh=batch["fresh"],
        whole_prefix=batch["whole_prefix"],
        disagreement_first=batch["disagreement_first"],
        also_top=also_top,
        repeatable_token=batch["repeatable_token"],
        backend=backend,
    )
    return decision.unmask.take(places)
