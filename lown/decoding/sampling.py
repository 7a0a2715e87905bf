"""From logits to each candidate's token and score, by its own request's sampler."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol

import numpy as np
import torch
from torch import Tensor

from lown.decoding.settings import CONFIDENCES, Settings
from lown.layers.batch import Array
from lown_kernels import predict

# A sort takes about 20 bytes a logit, so top_p takes this many rows at a time.
_ROWS_PER_SORT = 64


class Sampled(Protocol):
    """What the sampler reads of a request's `State`."""

    @property
    def settings(self) -> Settings: ...

    @property
    def candidates(self) -> np.ndarray: ...

    def noise_offsets(self) -> np.ndarray: ...


@dataclass(frozen=True)
class Noise(Generic[Array]):
    """Each candidate's temperature, and the key and the stream of its noise."""

    temperature: Array
    seed: Array
    offset: Array


@dataclass(frozen=True)
class SamplerBatch(Generic[Array]):
    """Each candidate's own options, so that its token never depends on the batch.

    An option that no request in the pass uses is `None`, and costs nothing.
    """

    banned: Array  # token ids, which all candidates share
    noise: Noise[Array] | None
    top_p: Array | None
    top_k: Array | None
    largest_top_k: int
    # For each confidence in use, the candidates that rank by it. Empty if all rank by probability.
    ranks_by: dict[str, Array]


def sampler_batch(
    states: Sequence[Sampled], num_candidates: int, banned: Sequence[int]
) -> SamplerBatch[np.ndarray]:
    """Return the options of the states' candidates, end to end and padded to `num_candidates`."""
    counts = [len(state.candidates) for state in states]
    all_settings = [state.settings for state in states]

    def by_candidate(
        option: Callable[[Settings], object], dtype: type, padding: int = 0
    ) -> np.ndarray:
        by_state: np.ndarray = np.array([option(settings) for settings in all_settings], dtype)
        values: np.ndarray = np.full(num_candidates, padding, dtype)
        values[: sum(counts)] = np.repeat(by_state, counts)
        return values

    noise = top_p = top_k = None
    if any(settings.temperature for settings in all_settings):
        offset = np.zeros(num_candidates, np.int64)
        offset[: sum(counts)] = np.concatenate([state.noise_offsets() for state in states])
        noise = Noise(
            temperature=by_candidate(lambda settings: settings.temperature, np.float32),
            seed=by_candidate(lambda settings: settings.seed or 0, np.int64),
            offset=offset,
        )
    if any(settings.top_p < 1 for settings in all_settings):
        top_p = by_candidate(lambda settings: settings.top_p, np.float32, padding=1)
    if largest_top_k := max(settings.top_k for settings in all_settings):
        top_k = by_candidate(lambda settings: settings.top_k, np.int64)
    ranks_by = {}
    in_use = {settings.confidence for settings in all_settings}
    if in_use != {"probability"}:
        names = by_candidate(lambda settings: settings.confidence, object)
        ranks_by = {name: names == name for name in CONFIDENCES if name in in_use}
    return SamplerBatch(np.array(banned, np.int64), noise, top_p, top_k, largest_top_k, ranks_by)


def sample(
    logits: Tensor, sampler: SamplerBatch[Tensor], backend: str | None
) -> tuple[Tensor, Tensor]:
    """Return each row's token and log-confidence. `top_k` overwrites the logits."""
    noise, top_p = sampler.noise, sampler.top_p
    if sampler.top_k is not None or top_p is not None:
        token_ids = torch.arange(logits.shape[1], device=logits.device)
        logits.masked_fill_((token_ids == sampler.banned[:, None]).any(0), -torch.inf)
    if sampler.top_k is not None:
        _keep_top_k(logits, sampler.top_k, sampler.largest_top_k)

    temperature = noise.temperature if noise else 0.0
    if top_p is not None:  # such a row is scored at its top token, and sampled below
        temperature = torch.where(top_p < 1, 0.0, temperature)

    def predict_by(confidence: str) -> tuple[Tensor, Tensor]:
        return predict(
            logits,
            banned=sampler.banned,
            temperature=temperature,
            seed=noise.seed if noise else None,
            offset=noise.offset if noise else None,
            score=CONFIDENCES[confidence],
            backend=backend,
        )

    in_use = list(sampler.ranks_by) or ["probability"]
    tokens, scores = predict_by(in_use[0])
    for name in in_use[1:]:
        scores = torch.where(sampler.ranks_by[name], predict_by(name)[1], scores)
    if top_p is None or noise is None:
        return tokens, scores

    sampled = _sample_nucleus(logits, top_p, noise, backend)
    if "probability" in in_use:  # the one score that depends on which token was chosen
        chosen_logit, scored_logit = logits.gather(1, torch.stack([sampled, tokens], 1)).float().T
        sampled_scores = scores + (chosen_logit - scored_logit)
        if not sampler.ranks_by:
            return sampled, sampled_scores
        scores = torch.where(sampler.ranks_by["probability"], sampled_scores, scores)
    return sampled, scores


def _keep_top_k(logits: Tensor, top_k: Tensor, largest_top_k: int) -> None:
    """Set all but each row's `top_k` largest logits to -inf.

    Logits that tie with the k-th largest stay, as they do in transformers and in Dream.
    """
    largest = logits.topk(min(largest_top_k, logits.shape[1])).values
    kth = largest.gather(1, top_k.clamp(1, largest.shape[1])[:, None] - 1)
    floor = kth.masked_fill(top_k[:, None] == 0, -torch.inf)
    logits.masked_fill_(logits < floor, -torch.inf)


def _sample_nucleus(
    logits: Tensor, all_top_p: Tensor, noise: Noise[Tensor], backend: str | None
) -> Tensor:
    """Sample among the fewest top tokens whose tempered probabilities sum to `top_p`."""
    tokens = []
    for start in range(0, len(logits), _ROWS_PER_SORT):
        rows = slice(start, start + _ROWS_PER_SORT)
        top_p = all_top_p[rows, None]
        temperature = noise.temperature[rows]
        falling = logits[rows].sort(descending=True).values
        tempered = (falling.float() - falling[:, :1].float()) / temperature[:, None]
        reached = tempered.softmax(1).cumsum(1) >= top_p
        last = (~reached).sum(1, keepdim=True).clamp(max=falling.shape[1] - 1)
        floor = falling.gather(1, last).masked_fill(top_p >= 1, -torch.inf)
        chosen, _ = predict(
            logits[rows].masked_fill(logits[rows] < floor, -torch.inf),
            temperature=temperature,
            seed=noise.seed[rows],
            offset=noise.offset[rows],
            confidence=False,
            backend=backend,
        )
        tokens.append(chosen)
    return torch.cat(tokens)
