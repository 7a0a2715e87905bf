"""Under a format, the prediction is the likeliest path through the format's automaton."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lown.decoding.sampling import Sampled, SamplerBatch, sample_with_logprobs
from lown.decoding.settings import Settings
from lown.layers.batch import Array
from lown_kernels import Automaton, AutomatonBatch, predict, predict_constrained

_NONE = -1  # no automaton, or no cell
BackendOf = Callable[[str], str | None]  # takes the name of an op


class Predicted(NamedTuple):
    """What a pass predicts for each of its candidates, on the device."""

    tokens: Tensor
    log_confidence: Tensor
    logprobs: Tensor | None  # None where they are the log-confidences
    path_states: Tensor | None = None  # the automaton's state before each token


@dataclass(frozen=True)
class PathBatch(Generic[Array]):
    """The arguments of `predict_constrained`. Each response is taken from its first mask on."""

    automata: dict[str, Array]  # the fields of an `AutomatonBatch`
    mask_id: int
    response: Array  # [states, length]
    # [states]
    start: Array
    max_tokens: Array
    # [candidates]
    cells: Array  # -1 for a candidate with no format
    is_filtered: Array | None  # it samples under `top_k` or `top_p`. None if no candidate does


@functools.lru_cache(maxsize=16)  # a batch keeps its formats for many steps
def _stacked(automata: tuple[Automaton, ...]) -> dict[str, np.ndarray]:
    tensors = AutomatonBatch.stack(automata)._asdict()
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def _is_filtered(settings: Settings) -> bool:
    return settings.temperature > 0 and (settings.top_k > 0 or settings.top_p < 1)


def path_batch(
    states: Sequence[Sampled], num_states: int, length: int, num_candidates: int
) -> PathBatch[np.ndarray] | None:
    """Return the states' formats, padded to these sizes, or `None` if no state has one."""
    automata = [state.settings.automaton for state in states]
    distinct = tuple(automaton for automaton in dict.fromkeys(automata) if automaton)
    if not distinct:
        return None
    mask_id = states[0].settings.mask_id
    response = np.full((num_states, length), mask_id, np.int64)
    indices, start, max_tokens = np.full((3, num_states), _NONE, np.int64)
    cells = np.full(num_candidates, _NONE, np.int64)
    is_filtered = np.zeros(num_candidates, bool)
    own = slice(0, 0)
    for row, (state, automaton) in enumerate(zip(states, automata, strict=True)):
        own = slice(own.stop, own.stop + len(state.candidates))
        if automaton is None:
            continue
        first_mask = int(state.candidates[0])
        indices[row] = distinct.index(automaton)
        start_state = automaton.walk(state.response[:first_mask].tolist())
        assert start_state is not None  # only tokens of a path are written
        start[row] = start_state
        # The positions that the response may still grow by count as masks with no logits.
        max_tokens[row] = state.settings.max_tokens - first_mask
        response[row, : len(state.response) - first_mask] = state.response[first_mask:]
        cells[own] = row * length + state.candidates - first_mask
        is_filtered[own] = _is_filtered(state.settings)
    return PathBatch(
        automata={**_stacked(distinct), "indices": indices},
        mask_id=mask_id,
        response=response,
        start=start,
        max_tokens=max_tokens,
        cells=cells,
        is_filtered=is_filtered if is_filtered.any() else None,
    )


def predict_candidates(
    logits: Tensor,
    sampler: SamplerBatch[Tensor],
    paths: PathBatch[Tensor] | None,
    backend_of: BackendOf,
) -> Predicted:
    """Return each row's token: its sampler's or, under a format, that of the likeliest path."""
    backend = backend_of("predict")
    if paths is None:
        return Predicted(*sample_with_logprobs(logits, sampler, backend))
    if sampler.top_k is None and sampler.top_p is None and not sampler.ranks_by:
        # The search gives a row with no format what `predict` would, so one read serves all.
        tokens, logprobs, path_states = _search(logits, sampler, paths, backend_of)
        return Predicted(tokens, logprobs, logprobs, path_states)

    sampled = Predicted(*sample_with_logprobs(logits, sampler, backend))
    if paths.is_filtered is None:
        tokens, logprobs, path_states = _search(logits, sampler, paths, backend_of)
    else:
        tokens, logprobs, path_states = _search_through(
            sampled.tokens, logits, sampler, paths, backend_of
        )

    # A margin or an entropy is of the model's top token, which the path may not take. Such a
    # position is no surer than its own token is likely.
    log_confidence = logprobs
    for name, ranks_by in sampler.ranks_by.items():
        if name != "probability":
            lower = torch.minimum(sampled.log_confidence, logprobs)
            log_confidence = torch.where(ranks_by, lower, log_confidence)
    has_format = paths.cells != _NONE
    sampled_logprobs = sampled.log_confidence if sampled.logprobs is None else sampled.logprobs
    return Predicted(
        tokens=torch.where(has_format, tokens, sampled.tokens),
        log_confidence=torch.where(has_format, log_confidence, sampled.log_confidence),
        logprobs=torch.where(has_format, logprobs, sampled_logprobs),
        path_states=path_states,
    )


def _search(
    logits: Tensor, sampler: SamplerBatch[Tensor], paths: PathBatch[Tensor], backend_of: BackendOf
) -> tuple[Tensor, Tensor, Tensor]:
    noise = sampler.noise
    temperature = noise.temperature if noise else 0.0
    if paths.is_filtered is not None:  # their noise is already in their draws
        temperature = torch.where(paths.is_filtered, 0.0, temperature)
    return predict_constrained(
        logits,
        paths.response,
        AutomatonBatch(**paths.automata),
        mask_id=paths.mask_id,
        cells=paths.cells,
        max_tokens=paths.max_tokens,
        start=paths.start,
        banned=sampler.banned,
        temperature=temperature,
        seed=noise.seed if noise else None,
        offset=noise.offset if noise else None,
        backend=backend_of("predict_constrained"),
    )


def _search_through(
    draws: Tensor,
    logits: Tensor,
    sampler: SamplerBatch[Tensor],
    paths: PathBatch[Tensor],
    backend_of: BackendOf,
) -> tuple[Tensor, Tensor, Tensor]:
    """Search with each filtered row's draw raised above that row's top token.

    `top_k` and `top_p` may cut every token that the format allows. So they shape only the draw, and
    where the format has no place for that, the path takes the likeliest token that it allows.
    """
    top_tokens, top_logprobs = predict(logits, banned=sampler.banned, backend=backend_of("predict"))
    drawn_logit, top_logit = logits.gather(1, torch.stack([draws, top_tokens], 1)).T
    assert paths.is_filtered is not None
    is_raised = paths.is_filtered & (draws != top_tokens)
    raised_logit = torch.where(is_raised, top_logit + 1, drawn_logit)
    raised = logits.scatter(1, draws[:, None], raised_logit[:, None])
    tokens, logprobs, path_states = _search(raised, sampler, paths, backend_of)
    below_top = logits.gather(1, tokens[:, None])[:, 0].float() - top_logit.float()
    is_changed = is_raised & ~logprobs.isnan()  # NaN says that there is no path
    return tokens, torch.where(is_changed, top_logprobs + below_top, logprobs), path_states
