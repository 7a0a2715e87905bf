"""One request inside an engine, from when it is added until it ends."""

from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lown.decoding import transfer
from lown.decoding.cost import Cost
from lown.decoding.policies import View
from lown.decoding.state import Prediction, State
from lown.engine.arena import Arena
from lown.engine.cache import RequestCache
from lown.engine.packing import Forward
from lown.engine.planning import Plan, Tiles
from lown.engine.prompt import EncodedPrompt, encode_prompt
from lown.models.loaded import LoadedModel
from lown.vision.pruning import most_attended

_NO_ROWS = np.empty(0, np.int64)


class Output(NamedTuple):
    """What a pass gives one sequence."""

    prediction: Prediction
    seconds: float  # its share of the pass
    probed_attention: Tensor | None  # for RedVTP


class Sequence:
    """A request's plan and its state and, once it has been admitted, its prompt and its cache."""

    prompt: EncodedPrompt  # set by `encode`
    forward: Forward  # set by `prepare`

    def __init__(self, loaded: LoadedModel, plan: Plan, request_id: int = 0) -> None:
        self.request_id = request_id
        self.plan = plan
        self.state = State(plan.settings, Cost(visual_tokens=plan.visual_tokens))
        self.cache: RequestCache | None = None
        self.is_encoded = False
        self.steps_reported = 0
        self.error: Exception | None = None

        # The scheduler keeps these three.
        self.tiles: Future[Tiles] | None = None  # set once they are being read ahead
        self.has_been_waited_for = False
        self.needs_to_be_alone = False  # it has run out of memory in a pass of its own

        self._loaded = loaded
        self._arena: Arena | None = None
        self._suffix = np.array(plan.settings.suffix, np.int64)
        self._awaits_redvtp = plan.pruning is not None and plan.pruning.method == "redvtp"
        self._probed_attention: Tensor | None = None
        self._flops = loaded.transformer.config.flop_model
        self._paper_flops = self._baseline_flops = self._executed_flops = self._scoring_flops = 0

    @property
    def has_news(self) -> bool:
        """Whether it has taken a step that has not been reported, or has ended."""
        state = self.state
        return self.error is not None or state.done or len(state.trace) > self.steps_reported

    @property
    def has_outgrown_its_plan(self) -> bool:
        return len(self.state.response) > self.plan.response_length

    def encode(self, tiles: Tiles) -> None:
        """Encode the images, which happens once."""
        encoded = encode_prompt(self._loaded, self.plan, tiles)
        self.prompt, self._executed_flops, self._scoring_flops = encoded
        self.is_encoded = True
        self.tiles = None

    def admit(self, arena: Arena | None) -> None:
        """Lay out the views and the cache for the plan's length. This follows each growth too."""
        self._arena = arena if any(self.plan.cache_lengths) else None
        self._use_prompt(self.prompt)
        full_forward_flops = self._flops.paper_flops(self.plan.full_length)
        self._baseline_flops += self.plan.settings.steps * full_forward_flops
        self._probed_attention = None  # it saw none of the new masks, so RedVTP probes again

    def prepare(self) -> None:
        """Plan the forward that is due. If that forward fails, this may be called again."""
        self._prune_if_due()
        state = self.state
        self.forward = self.plan_forward(state.view, state.response, state.candidates)

    def advance(self, output: Output) -> None:
        """Take the result of the due forward. Nothing else changes the answer."""
        forward = self.forward
        self.record(forward)
        if (attention := output.probed_attention) is not None:
            self._probed_attention = attention
            self._scoring_flops += (
                2 * self._flops.num_layers * attention.numel() * self._flops.hidden_size
            )
        self.state.cost.seconds += output.seconds
        self.state.advance(output.prediction, cached=forward.num_tokens < forward.length)

    def plan_forward(self, view: View, response: np.ndarray, candidates: np.ndarray) -> Forward:
        """Return the forward that predicts `candidates`, ascending positions in a block.

        It changes nothing, so a forward that fails can be tried again.
        """
        prompt_ids, positions = self._views[view]
        token_ids = np.concatenate([prompt_ids, response, self._suffix])
        prompt_length = len(prompt_ids)
        length = len(token_ids)
        block = int(candidates[0]) // self.plan.settings.block_length
        start, stop = self._rows_to_run(view, block, prompt_length, length)

        highest_id = int(response.max())
        if highest_id >= self._loaded.transformer.config.embedding_rows:
            raise ValueError(
                f"the model chose token {highest_id}, for which its checkpoint has no embedding"
            )
        visual_rows = _NO_ROWS
        if view == "full" and start < prompt_length:
            visual_rows = self.prompt.visual_positions[self.prompt.visual_positions >= start]
        visual_embeddings = None
        if len(visual_rows):
            visual_embeddings = self.prompt.visual_embeddings[-len(visual_rows) :]
        # With shifted logits, a position is predicted by the row before it. Row 0 predicts itself.
        logit_rows = np.maximum(candidates + (prompt_length - self._loaded.family.logit_shift), 0)
        return Forward(
            view=view,
            block=block,
            start=start,
            stop=stop,
            prompt_length=prompt_length,
            response_length=len(response),
            length=length,
            closed_prefix=prompt_length if self.plan.prefix_lm else 0,
            token_ids=token_ids[start:stop],
            positions=positions[start:stop],
            visual_rows=visual_rows,
            visual_embeddings=visual_embeddings,
            logit_rows=logit_rows,
            first_slot=self.cache.first_slot(view) if self.cache else None,
            is_probed=self._awaits_redvtp and view == "full",
        )

    def record(self, forward: Forward) -> None:
        """Note what a forward has written to the cache, and what it has cost."""
        flops = self._flops
        if self.cache:
            self.cache.mark_written(forward.view, forward.block, forward.start, forward.stop)
        num_pairs = sum(num_queries * num_keys for num_queries, num_keys in forward.spans)
        self._paper_flops += flops.paper_flops(forward.num_tokens, num_pairs)
        self._executed_flops += flops.executed_flops(
            forward.num_tokens, num_pairs, forward.length, len(forward.logit_rows)
        )

    def release_cache(self) -> None:
        if self.cache:
            self.cache.release()
            self.cache = None

    def fill_in_cost(self) -> None:
        """Fill in the state's cost, once its decode has ended."""
        cost = self.state.cost
        cost.relative_flops = (self._paper_flops + self._scoring_flops) / self._baseline_flops
        cost.executed_flops = self._executed_flops + self._scoring_flops
        cost.scoring_flops = self._scoring_flops
        cost.kept_visual_tokens = len(self.prompt.visual_positions)

    def _prune_if_due(self) -> None:
        """After RedVTP's probed forward, keep the visual tokens that the masks attended to most."""
        if self._probed_attention is None or self.plan.pruning is None:
            return
        on_host = {
            "masked": np.flatnonzero(self.state.response == self._loaded.mask_id),
            "visual": self.prompt.visual_positions,
        }
        masked, visual = transfer.upload(on_host, self._loaded.device).values()
        num_kept = self.plan.pruning.kept(len(visual))
        kept = most_attended(self._probed_attention.index_select(1, visual), masked, num_kept)
        self._use_prompt(self.prompt.keep_visual(kept))
        self._probed_attention = None
        self._awaits_redvtp = False

    def _rows_to_run(
        self, view: View, block: int, prompt_length: int, length: int
    ) -> tuple[int, int]:
        if self.cache is None:
            return 0, length
        start, stop = self.cache.rows_to_run(view, block, prompt_length, length)
        # With shifted logits, the block's first position is predicted by the row before it.
        block_start = prompt_length + block * self.plan.settings.block_length
        first_logit_row = block_start - self._loaded.family.logit_shift
        return min(start, max(first_logit_row, 0)), stop

    def _use_prompt(self, prompt: EncodedPrompt) -> None:
        """Lay out both views around a prompt. Their positions change, so the cache starts anew."""
        full_length = self.plan.text_length + len(prompt.visual_positions)
        full_ids = np.zeros(prompt.length, np.int64)
        full_ids[prompt.text_positions] = prompt.text_ids
        full_positions = np.arange(full_length)
        text_positions = np.concatenate([prompt.text_positions, full_positions[prompt.length :]])
        self.prompt = prompt
        # For each view, the ids of its prompt and the positions of all its rows.
        self._views = {
            "full": (full_ids, full_positions),
            "text": (prompt.text_ids, text_positions),
        }
        self.release_cache()
        if self._arena is not None:
            self.cache = RequestCache(self._arena.views, self.plan, full_length)
