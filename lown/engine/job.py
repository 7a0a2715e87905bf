"""The model's side of one live request: its prompt, its caches, and what its forwards cost."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lown.decoding.cost import Cost
from lown.decoding.state import State
from lown.decoding.transfer import upload
from lown.engine.planning import Plan
from lown.engine.prompt import EmbeddedPrompt, embed_prompt
from lown.layers.attention import AttentionProbe, Segment
from lown.models.loaded import LoadedModel
from lown.vision.pruning import most_attended
from lown_kernels import KVViews


@dataclass
class Rows:
    """One request's share of a packed forward."""

    segment: Segment
    prompt: tuple[Tensor, Tensor] | None  # embeddings and positions, unless they are cached
    ids: np.ndarray  # what runs of the response and the suffix
    positions: np.ndarray
    candidates: np.ndarray  # as rows of the segment


class Job:
    def __init__(self, parts: LoadedModel, plan: Plan, views: KVViews | None) -> None:
        self._parts, self._plan = parts, plan
        self._widths = parts.transformer.config.widths
        self._views = views if any(plan.cache_lengths) else None
        self._handle: int | None = None
        self._cached_block = 0
        self._probe: AttentionProbe | None = None
        self._awaits_redvtp = plan.pruning is not None and plan.pruning.method == "redvtp"
        self._suffix = np.array(plan.settings.suffix, np.int64)
        self.state = State(plan.settings, Cost(visual_tokens=plan.visual_tokens))

        prompt, self._scoring_flops = embed_prompt(parts, plan)
        self._executed_flops, self._paper_flops = prompt.flops, 0
        self._use_prompt(prompt)

    def next_rows(self) -> Rows:
        """Lay out the state's due forward, and charge for it."""
        state, plan = self.state, self._plan
        if self._probe is not None:
            self._prune_by_attention(self._probe)
        embeddings, positions = self._prompts[state.view]
        prompt_length = len(embeddings)
        tail = np.concatenate([state.response, self._suffix])
        length = prompt_length + len(tail)
        start, stop = self._rows_to_run(prompt_length, length)
        runs_prompt = start < prompt_length

        segment = Segment(
            stop - start, closed_prefix=prompt_length if plan.prefix_lm and runs_prompt else 0
        )
        if self._views is not None and self._handle is not None:
            segment.cache, segment.cache_start = (
                self._views.all_layers(self._handle, state.view),
                start,
            )
            self._views.mark_written(self._handle, state.view, start, stop)
        if self._awaits_redvtp and state.view == "full":
            response = slice(prompt_length, prompt_length + len(state.response))
            weights = embeddings.new_zeros((len(state.response), length), dtype=torch.float32)
            segment.probe = self._probe = AttentionProbe(response, weights)
            self._scoring_flops += 2 * self._widths.layers * weights.numel() * self._widths.width

        closed = segment.closed_prefix
        pairs = closed**2 + (segment.length - closed) * length
        self._paper_flops += self._widths.paper_flops(segment.length, pairs)
        self._executed_flops += self._widths.executed_flops(
            segment.length, pairs, length, len(state.candidates)
        )
        state.rows_run, state.cached = segment.length, segment.length < length

        run = np.arange(max(start - prompt_length, 0), stop - prompt_length)
        return Rows(
            segment,
            (embeddings, positions) if runs_prompt else None,
            tail[run],
            len(self._prompt.embeddings) + run,
            prompt_length - start + state.candidates,
        )

    def finish(self) -> None:
        """Free the caches and total the cost."""
        self._release()
        cost, plan = self.state.cost, self._plan
        whole_baseline = plan.settings.steps * self._widths.paper_flops(plan.full_length)
        cost.relative_flops = (self._paper_flops + self._scoring_flops) / whole_baseline
        cost.executed_flops = self._executed_flops + self._scoring_flops
        cost.scoring_flops = self._scoring_flops
        cost.kept_visual_tokens = len(self._prompt.visual_rows)

    def _rows_to_run(self, prompt_length: int, length: int) -> tuple[int, int]:
        views, handle, state, plan = self._views, self._handle, self.state, self._plan
        if views is None or handle is None:
            return 0, length
        # Under prefix_lm the prompt's keys and values never go stale.
        exact = prompt_length if plan.prefix_lm else 0
        if state.block != self._cached_block:
            self._cached_block = state.block
            for view, reserved in zip(("full", "text"), plan.cache_lengths, strict=True):
                if reserved:
                    views.invalidate(
                        handle, view, len(self._prompts[view][0]) if plan.prefix_lm else 0
                    )
        if views.age(handle, state.view, 0, exact) is None:
            return 0, length
        if plan.cache is None or views.needs_refresh(
            handle, state.view, plan.refresh_interval, exact
        ):
            return exact, length
        block_start, block_end = state.block_span
        return (
            prompt_length + block_start,
            prompt_length + block_end if plan.cache == "dual" else length,
        )

    def _use_prompt(self, prompt: EmbeddedPrompt) -> None:
        """Both views' positions follow from the prompt, so both caches start anew."""
        embeddings, text_rows = prompt.embeddings, prompt.text_rows
        self._prompt = prompt
        self._prompts = {
            "full": (embeddings, torch.arange(len(embeddings), device=embeddings.device)),
            "text": (embeddings.index_select(0, text_rows), text_rows),
        }
        self._release()
        if self._views is not None:
            full_length = self._plan.text_length + len(prompt.visual_rows)
            self._handle = self._views.allocate(full_length, self._plan.cache_lengths[1])

    def _release(self) -> None:
        if self._views is not None and self._handle is not None:
            self._views.release(self._handle)
            self._handle = None

    def _prune_by_attention(self, probe: AttentionProbe) -> None:
        assert self._plan.pruning is not None
        self._probe, self._awaits_redvtp = None, False
        masked = np.flatnonzero(self.state.response == self._parts.mask_id)
        still_masked = upload({"rows": masked}, self._parts.device)["rows"]
        visual_rows = self._prompt.visual_rows
        keep = self._plan.pruning.kept(len(visual_rows))
        picks = most_attended(probe.weights.index_select(1, visual_rows), still_masked, keep)
        self._use_prompt(self._prompt.keep_visual(picks))
