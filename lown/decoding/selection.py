"""Which candidates to unmask: the states side by side, as the one selection kernel takes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

import numpy as np
import torch
from torch import Tensor

from lown.decoding.paths import Predicted
from lown.decoding.state import NO_TOKEN, Prediction, State
from lown.decoding.window import WindowTables, in_window, window_tables
from lown.layers.batch import Array
from lown_kernels import certify_and_select


@dataclass(frozen=True)
class TableSizes:
    """The arrays' sizes. What the states do not fill is padding, which selects nothing."""

    states: int
    length: int  # of a response
    candidates: int  # of all the states together

    @classmethod
    def fitting(cls, states: Sequence[State]) -> "TableSizes":
        return cls(
            states=len(states),
            length=max(len(state.response) for state in states),
            candidates=sum(len(state.candidates) for state in states),
        )


@dataclass(frozen=True)
class StateTables(Generic[Array]):
    """The arguments of `certify_and_select`, on the host or on the device.

    All but `window` are always present, so that one build of the kernel and one CUDA graph serve
    any rules.
    """

    # [states, length]
    text: Array
    anchor: Array
    response: Array
    confidence: Array
    candidates: Array
    # Index maps between the flat predictions and that grid.
    candidate_cells: Array  # [candidates]
    prediction_index: Array  # [states, length]; 0 where there is no candidate
    # [states]
    k: Array
    fresh: Array
    whole_prefix: Array
    disagreement_first: Array
    also_top: Array
    repeatable_token: Array
    take_last: Array
    # [states, 2]: a factor and a threshold, in which 0 is off.
    accept: Array
    parallel: Array
    window: WindowTables[Array] | None  # if any state has a format


def state_tables(states: Sequence[State], sizes: TableSizes) -> StateTables[np.ndarray]:
    grid = (sizes.states, sizes.length)
    text, anchor, response = np.full((3, *grid), NO_TOKEN, np.int64)
    k, also_top, repeatable_token = np.full((3, sizes.states), NO_TOKEN, np.int64)
    fresh, whole_prefix, disagreement_first, take_last = np.zeros((4, sizes.states), bool)
    accept, parallel = np.zeros((2, sizes.states, 2), np.float32)
    tables = StateTables[np.ndarray](
        text=text,
        anchor=anchor,
        response=response,
        confidence=np.zeros(grid, np.float32),
        candidates=np.zeros(grid, bool),
        candidate_cells=np.zeros(sizes.candidates, np.int64),
        prediction_index=np.zeros(grid, np.int64),
        k=k,
        fresh=fresh,
        whole_prefix=whole_prefix,
        disagreement_first=disagreement_first,
        also_top=also_top,
        repeatable_token=repeatable_token,
        take_last=take_last,
        accept=accept,
        parallel=parallel,
        window=window_tables(states, sizes.states, sizes.length),
    )
    for row, state in enumerate(states):
        _fill_row(tables, row, state)
    cells = np.flatnonzero(tables.candidates)
    tables.candidate_cells[: len(cells)] = cells
    tables.prediction_index[tables.candidates] = np.arange(len(cells))
    return tables


def _fill_row(tables: StateTables[np.ndarray], row: int, state: State) -> None:
    settings = state.settings
    length = len(state.response)
    tables.text[row, :length] = state.text
    tables.anchor[row, :length] = state.anchor
    tables.response[row, :length] = state.response
    tables.confidence[row, :length] = state.log_confidence
    tables.candidates[row, state.candidates] = True
    tables.k[row] = state.k
    tables.fresh[row] = state.fresh
    tables.whole_prefix[row] = settings.policy.whole_prefix
    tables.disagreement_first[row] = settings.policy.disagreement_first
    if settings.repeatable_token is not None:
        tables.repeatable_token[row] = settings.repeatable_token
    if rule := settings.accept:
        tables.accept[row] = rule

    if (rule := settings.parallel) and state.view == "full":
        tables.parallel[row] = rule
        # Under a certificate the step writes its own choice, and a second unsure token beside that
        # would break the sentence. So only the other policies keep Fast-dLLM's floor of one.
        tables.also_top[row] = 0 if settings.policy.certifies else 1
        # LLaDA-V's own code never leaves the response's last mask for a step of its own.
        masks = np.count_nonzero(state.response == settings.mask_id)
        has_all_masks = len(state.candidates) == masks and settings.automaton is None
        tables.take_last[row] = rule.factor > 0 and has_all_masks


def select(tables: StateTables[Tensor], predicted: Predicted, backend: str | None) -> Tensor:
    """Return each candidate's token, its log-confidence, whether to unmask it, and any others.

    They are the rows of one int64 tensor, so that one read fetches them. `unpack` parts them again.
    """
    tokens, log_confidence, logprobs, path_states = predicted
    # The new predictions are the anchor of a fresh state, and the TEXT-ONLY tokens of any other.
    # Positions that are not candidates take the first prediction, which the kernel ignores.
    fresh = tables.fresh[:, None]
    new_tokens = tokens.take(tables.prediction_index)
    new_confidence = log_confidence.take(tables.prediction_index)
    anchor_confidence = torch.where(fresh, new_confidence, tables.confidence)
    candidates = tables.candidates
    if tables.window is not None and path_states is not None:
        new_states = path_states.take(tables.prediction_index)
        anchor_states = torch.where(fresh, new_states, tables.window.anchor_states)
        candidates = in_window(tables.window, candidates, anchor_states, anchor_confidence)
    decision = certify_and_select(
        text_tokens=torch.where(fresh, tables.text, new_tokens),
        anchor_tokens=torch.where(fresh, new_tokens, tables.anchor),
        anchor_confidence=anchor_confidence,
        response=tables.response,
        candidates=candidates,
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
    unmask = decision.unmask.take(tables.candidate_cells)
    rows = [tokens, log_confidence.view(torch.int32), unmask]
    if logprobs is not None:
        rows.append(logprobs.view(torch.int32))
    if path_states is not None:  # which come with logprobs
        rows.append(path_states)
    return torch.stack(rows)


def unpack(selected: np.ndarray, states: Sequence[State]) -> list[Prediction]:
    """Return each state's share of what `select` gave."""
    tokens, confidence_bits, unmask, *others = selected
    log_confidence = _as_floats(confidence_bits)
    logprobs = _as_floats(others[0]) if others else log_confidence
    unmask = unmask != 0
    predictions = []
    start = 0
    for state in states:
        own = slice(start, start + len(state.candidates))
        path_states = others[1][own] if len(others) > 1 else None
        predictions.append(
            Prediction(tokens[own], log_confidence[own], logprobs[own], unmask[own], path_states)
        )
        start = own.stop
    return predictions


def _as_floats(bits: np.ndarray) -> np.ndarray:
    return bits.astype(np.int32).view(np.float32)
