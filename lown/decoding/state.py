"""One request's progress. The host owns all of it; nothing stays on the device between steps."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lown.decoding.cost import Cost
from lown.decoding.lengths import MAX_GEN_LENGTH
from lown.decoding.policies import View
from lown.decoding.result import Result, Step
from lown.decoding.settings import Settings
from lown.decoding.stops import first_id_stop, unmasked_runs
from lown_kernels import BackendError

NO_TOKEN = -1


class Prediction(NamedTuple):
    """What one forward gives for a state's candidates."""

    tokens: np.ndarray
    log_confidence: np.ndarray
    logprobs: np.ndarray
    unmask: np.ndarray  # whether to write the anchor's token there
    path_states: np.ndarray | None = None  # under a format, the state before each token


class State:
    """The response so far, the anchor, and the forward that is due next."""

    def __init__(self, settings: Settings, cost: Cost | None = None) -> None:
        length = settings.gen_length
        self.settings = settings
        self.cost = cost or Cost()
        self.trace: list[Step] = []
        self.error: ValueError | None = None
        self.response = np.full(length, settings.mask_id, np.int64)
        self.response[: len(settings.draft)] = settings.draft
        self.text = np.full(length, NO_TOKEN, np.int64)
        self.anchor = np.full(length, NO_TOKEN, np.int64)
        self.log_confidence = np.zeros(length, np.float32)
        self.anchor_logprobs = np.zeros(length, np.float32)
        self.anchor_states = np.zeros(length, np.int64)  # under a format, those of its path
        self.stop_at = length  # where the earliest stop so far begins
        # If a stop string starts in the token at `stop_at`, this is where the run of unmasked
        # tokens that holds the string ends.
        self.stop_run_end: int | None = None
        self.block = -1
        self.candidates = np.empty(0, np.int64)  # ascending positions
        self.view: View = "full"  # the forward that is due

        self._rng = random.Random(settings.seed or 0)
        self._counts: Sequence[int] = ()  # what the schedule asks of each step of this block
        self._anchor_step: int | None = None
        self._block_first_step = 0
        self._open_step()

    @property
    def done(self) -> bool:
        return self.error is not None or len(self.candidates) == 0

    @property
    def answer_end(self) -> int:
        """Where the answer ends as far as is known: at a stop, or where it will be cut."""
        return min(self.stop_at, self.settings.max_tokens)

    @property
    def has_stopped(self) -> bool:
        """Whether a stop starts within `max_tokens`."""
        return self.stop_at < min(len(self.response), self.settings.max_tokens)

    @property
    def block_span(self) -> tuple[int, int]:
        length = self.settings.block_length
        return self.block * length, (self.block + 1) * length

    @property
    def fresh(self) -> bool:
        """Whether the due forward replaces the anchor, rather than tests it."""
        return self.view == "full" or not self.settings.policy.certifies

    @property
    def k(self) -> int:
        """How many positions the schedule asks this step to unmask."""
        settings = self.settings
        if settings.parallel and self.view == "full" and not settings.policy.certifies:
            return 1  # the parallel rule stands in for the schedule
        step = len(self.trace) - self._block_first_step
        return self._counts[min(step, len(self._counts) - 1)]

    def noise_offsets(self) -> np.ndarray:
        """Return the noise stream of each candidate.

        A policy that certifies compares samples, so it needs the same noise in both views and at
        every step. Any other policy draws new noise at each step.
        """
        step = 0 if self.settings.policy.certifies else len(self.trace)
        return step * self.settings.gen_length + self.candidates

    def advance(self, prediction: Prediction, cached: bool = False) -> None:
        """Take the due forward's prediction. `cached` says that it reused keys and values."""
        tokens, log_confidence, logprobs, unmask, path_states = prediction
        if self.view == "full":
            self.cost.full_forwards += 1
        else:
            self.cost.text_forwards += 1
        if np.isnan(log_confidence).any():
            self.error = ValueError(
                "the model gave NaN or infinite logits, or no token is allowed: "
                "try another dtype (bfloat16 or float32)"
            )
            return
        if self.fresh:
            self.anchor[self.candidates] = tokens
            self.log_confidence[self.candidates] = log_confidence
            self.anchor_logprobs[self.candidates] = logprobs
            if path_states is not None:
                self.anchor_states[self.candidates] = path_states
            self._anchor_step = len(self.trace)
        else:
            self.text[self.candidates] = tokens
        if unmask.any():
            self._write(self.candidates[unmask], cached)
            self._open_step()
        elif self.fresh:  # the same forward would be due again, for ever
            self.error = BackendError(
                "the selection kernel unmasked nothing after a fresh prediction, which is a fault "
                "in it: use the backend 'reference'"
            )
        else:
            self.view = "full"

    def result(self) -> Result:
        if not self.trace:  # a draft with no holes takes no step
            self._find_stop(np.arange(self.settings.gen_length))
        tokens = [*self.response[: self.answer_end].tolist(), *self.settings.suffix]
        result = Result(None, tokens, self.trace, self.cost, self.settings.seed)
        result.logprobs = self._logprobs() + [None] * len(self.settings.suffix)
        if self.has_stopped or self._has_end_token() or self._has_filled_its_draft():
            result.finish_reason = "stop"
        return result

    def _logprobs(self) -> list[float | None]:
        """Return one for each position of the answer, or None where the draft gave the token."""
        written: dict[int, float] = {}
        for step in self.trace:
            written.update(zip(step.positions, step.logprobs, strict=True))
        return [written.get(position) for position in range(self.answer_end)]

    def _has_end_token(self) -> bool:
        return bool(np.isin(self.response[: self.answer_end], self.settings.end_tokens).any())

    def _has_filled_its_draft(self) -> bool:
        """Return whether the draft is as long as the answer, which then had only holes to fill."""
        return len(self.settings.draft) == len(self.response) == self.answer_end

    def _write(self, positions: np.ndarray, cached: bool) -> None:
        assert self._anchor_step is not None
        self.response[positions] = self.anchor[positions]
        step = Step(
            route=self.view,
            positions=positions.tolist(),
            tokens=self.anchor[positions].tolist(),
            confidences=np.exp(self.log_confidence[positions], dtype=np.float64).tolist(),
            block=self.block,
            need=min(self.k, len(positions)),
            anchor_age=len(self.trace) - self._anchor_step,
            cached=cached,
            logprobs=self.anchor_logprobs[positions].tolist(),
        )
        self.trace.append(step)
        # The first step also looks through the draft.
        self._find_stop(positions if len(self.trace) > 1 else np.arange(len(self.response)))
        masked = self.response[self.candidates] == self.settings.mask_id
        self.candidates = self.candidates[masked & (self.candidates < self.stop_at)]
        # Positions past `max_tokens` are candidates like any others, so that no token depends on
        # that ceiling. Once only they are left, the answer is known.
        if len(self.candidates) and self.candidates[0] >= self.settings.max_tokens:
            self.candidates = self.candidates[:0]

    def _find_stop(self, written: np.ndarray) -> None:
        """Look for a stop, now that these positions have tokens."""
        settings = self.settings
        id_stop = first_id_stop(self.response, settings.stop, self.stop_at)
        if id_stop < self.stop_at:
            self.stop_at = id_stop
            self.stop_run_end = None
        if settings.text_stops is None:
            return
        for start, end in unmasked_runs(self.response, settings.mask_id):
            has_changed = ((written >= start) & (written < end)).any()
            if start >= self.stop_at or not has_changed:
                continue
            found = settings.text_stops.first_token(self.response[start:end].tolist())
            if found is not None and start + found < self.stop_at:
                self.stop_at = start + found
                self.stop_run_end = end

    def _open_step(self) -> None:
        """Go on to the next block that has masks, if need be, and choose the step's first view."""
        while len(self.candidates) == 0:
            if self._needs_more_masks():
                self._grow()
            if self.block_span[1] >= self.answer_end:
                return
            self._open_block()
        self.view = self.settings.policy.first_view(len(self.trace), self._rng)
        # With no anchor to test and every candidate to be taken, TEXT-ONLY can change nothing.
        if not self.fresh and self._anchor_step is None and self.k >= len(self.candidates):
            self.view = "full"

    def _needs_more_masks(self) -> bool:
        """Return whether the response has filled with no end, and may be longer."""
        is_full = self.block_span[1] >= len(self.response)
        has_room = len(self.response) < self.settings.max_tokens
        return is_full and has_room and not self.has_stopped and not self._has_end_token()

    def _grow(self) -> None:
        """Add another `gen_length` of masks. What is written stays."""
        added = (0, min(self.settings.gen_length, MAX_GEN_LENGTH - len(self.response)))
        self.response = np.pad(self.response, added, constant_values=self.settings.mask_id)
        self.text = np.pad(self.text, added, constant_values=NO_TOKEN)
        self.anchor = np.pad(self.anchor, added, constant_values=NO_TOKEN)
        self.log_confidence = np.pad(self.log_confidence, added)
        self.anchor_logprobs = np.pad(self.anchor_logprobs, added)
        self.anchor_states = np.pad(self.anchor_states, added)
        self.stop_at = len(self.response)

    def _open_block(self) -> None:
        settings = self.settings
        self.block += 1
        start, end = self.block_span
        masks = start + np.flatnonzero(self.response[start:end] == settings.mask_id)
        self.candidates = masks[masks < self.stop_at]
        num_first_blocks = len(settings.counts_by_block)
        if self.block < num_first_blocks:
            self._counts = settings.counts_by_block[self.block]
        else:
            self._counts = settings.schedule.counts(len(masks), settings.steps // num_first_blocks)
        self._anchor_step = None  # an anchor covers only its own block's candidates
        self._block_first_step = len(self.trace)
