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


class Sampled(Protocol):
    """What the sampler reads of a request's `State`."""

    @property
    def settings(self) -> Settings: ...

    @property
    def response(self) -> np.ndarray: ...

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
    if any(settings.top_k for settings in all_settings):
        top_k = by_candidate(lambda settings: settings.top_k, np.int64)
    ranks_by = {}
    in_use = {settings.confidence for settings in all_settings}
    if in_use != {"probability"}:
        names = by_candidate(lambda settings: settings.confidence, object)
        ranks_by = {name: names == name for name in CONFIDENCES if name in in_use}
    return SamplerBatch(np.array(banned, np.int64), noise, top_p, top_k, ranks_by)


def sample_with_logprobs(
    logits: Tensor, sampler: SamplerBatch[Tensor], backend: str | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return what `sample` does, and each token's log-probability among all that are not banned.

    The third is None where the log-confidences are just that, so that it costs nothing there.
    """
    tokens, log_confidence = sample(logits, sampler, backend)
    if sampler.top_k is None and not sampler.ranks_by:
        return tokens, log_confidence, None
    top_tokens, top_logprobs = predict(logits, banned=sampler.banned, backend=backend)
    chosen_logit, top_logit = logits.gather(1, torch.stack([tokens, top_tokens], 1)).float().T
    return tokens, log_confidence, top_logprobs + (chosen_logit - top_logit)


def sample(
    logits: Tensor, sampler: SamplerBatch[Tensor], backend: str | None
) -> tuple[Tensor, Tensor]:
    """Return each row's token and log-confidence."""
    noise = sampler.noise

    def predict_by(confidence: str) -> tuple[Tensor, ...]:
        return predict(
            logits,
            banned=sampler.banned,
            temperature=noise.temperature if noise else 0.0,
            top_k=sampler.top_k,
            top_p=sampler.top_p,
            seed=noise.seed if noise else None,
            offset=noise.offset if noise else None,
            score=CONFIDENCES[confidence],
            backend=backend,
        )

    in_use = list(sampler.ranks_by) or ["probability"]
    tokens, scores = predict_by(in_use[0])
    for name in in_use[1:]:
        scores = torch.where(sampler.ranks_by[name], predict_by(name)[1], scores)
    return tokens, scores
