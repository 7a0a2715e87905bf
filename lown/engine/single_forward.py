"""Forwards outside any decode, for `Model.prepare` and the measurements. No state advances."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lown.decoding import transfer
from lown.decoding.paths import path_batch, predict_candidates
from lown.decoding.policies import View
from lown.decoding.sampling import sampler_batch
from lown.decoding.settings import Settings
from lown.decoding.state import State
from lown.engine.arena import Arena
from lown.engine.planning import Plan
from lown.engine.runner import Runner
from lown.engine.sequence import Sequence
from lown.models.loaded import LoadedModel


@dataclass(frozen=True)
class Snapshot:
    """A response at one moment of a decode, with what is needed to predict its candidates."""

    settings: Settings
    response: np.ndarray
    candidates: np.ndarray
    candidate_noise: np.ndarray  # each candidate's noise stream

    @classmethod
    def of(cls, state: State) -> "Snapshot":
        return cls(state.settings, state.response.copy(), state.candidates, state.noise_offsets())

    def noise_offsets(self) -> np.ndarray:
        return self.candidate_noise

    def with_token(self, position: int, token: int) -> "Snapshot":
        """Return the snapshot with one more candidate written."""
        response = self.response.copy()
        response[position] = token
        others = self.candidates != position
        return Snapshot(
            self.settings, response, self.candidates[others], self.candidate_noise[others]
        )


class SingleForwards:
    """A request's sequence outside any engine, with a runner and an arena of its own."""

    def __init__(self, loaded: LoadedModel, plan: Plan, has_cache: bool = True) -> None:
        arena = Arena(loaded)
        if has_cache and any(plan.cache_lengths):
            arena.reserve_exactly(sum(plan.cache_lengths))
        self.sequence = Sequence(loaded, plan)
        self.sequence.encode(plan.read_tiles())
        self.sequence.admit(arena if has_cache else None)
        self._loaded = loaded
        self._runner = Runner(loaded, arena)

    def logits(self, view: View, response: np.ndarray, candidates: np.ndarray) -> Tensor:
        """Run one forward, and return its candidates' logits. Any cache is written."""
        forward = self.sequence.plan_forward(view, response, candidates)
        logits = self._runner.logits(forward)
        self.sequence.record(forward)
        return logits

    @torch.inference_mode()
    def predict(self, view: View, snapshot: Snapshot) -> tuple[np.ndarray, np.ndarray]:
        """Return the candidates' tokens and log-confidences in one view."""
        loaded = self._loaded
        logits = self.logits(view, snapshot.response, snapshot.candidates)
        num_candidates = len(snapshot.candidates)
        on_host = {
            "sampler": sampler_batch([snapshot], num_candidates, loaded.banned_ids),
            "paths": path_batch([snapshot], 1, len(snapshot.response), num_candidates),
        }
        uploaded = transfer.upload(on_host, loaded.device)
        predicted = predict_candidates(logits, **uploaded, backend_of=loaded.backend_of)
        return transfer.download(predicted.tokens), transfer.download(predicted.log_confidence)
