"""Forwards outside any decode, for `Model.prepare` and the measurements. No state advances."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lown.decoding import transfer
from lown.decoding.policies import View
from lown.decoding.sampling import sample, sampler_batch
from lown.decoding.settings import Settings
from lown.decoding.state import State
from lown.engine.job import ForwardPlan, Job
from lown.engine.runner import PackedForward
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


def forward_logits(loaded: LoadedModel, forward: ForwardPlan) -> Tensor:
    """Run one planned forward, and return its candidates' logits."""
    packed = PackedForward(loaded, [forward], forward.job.arena)
    return packed.logits(_uploaded(packed.inputs, loaded.device))


@torch.inference_mode()
def predict_view(
    loaded: LoadedModel, job: Job, view: View, snapshot: Snapshot
) -> tuple[np.ndarray, np.ndarray]:
    """Return the candidates' tokens and log-confidences in one view. The job's cache is written."""
    forward = job.plan_forward(view, snapshot.response, snapshot.candidates)
    logits = forward_logits(loaded, forward)
    job.commit(forward, probed_attention=None)
    sampler = sampler_batch([snapshot], len(snapshot.candidates), loaded.banned_ids)
    backend = loaded.backend_of("predict")
    tokens, log_confidence = sample(logits, _uploaded(sampler, loaded.device), backend)
    return transfer.download(tokens), transfer.download(log_confidence)


def _uploaded(batch: object, device: torch.device) -> Any:
    return transfer.rebuild(batch, transfer.upload(transfer.flatten(batch), device))
