"""The model's side of one live request: its prompt, its cache, and what its forwards cost."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from lown.decoding import transfer
from lown.decoding.cost import Cost
from lown.decoding.policies import View
from lown.decoding.state import State
from lown.engine.arena import Arena
from lown.engine.cache import RequestCache
from lown.engine.planning import Plan, Tiles
from lown.engine.prompt import EncodedPrompt, encode_prompt
from lown.models.loaded import LoadedModel
from lown.vision.pruning import most_attended

_NO_ROWS = np.empty(0, np.int64)


@dataclass(frozen=True)
class ForwardPlan:
    """One request's share of a pass. A row is a token's index in the request's view."""

    job: "Job"
    view: View
    block: int  # the block that holds the candidates
    start: int  # the rows from `start` to `stop` run, and the cache holds the others
    stop: int
    prompt_length: int
    length: int  # the whole view's, with the response and the suffix
    closed_prefix: int  # this many leading rows attend only to one another (prefix-LM)
    token_ids: np.ndarray  # one for each row that runs
    positions: np.ndarray  # one for each row that runs
    visual_rows: np.ndarray  # the visual rows that run, which are always the prompt's last ones
    logit_rows: np.ndarray  # the row that predicts each candidate
    is_probed: bool  # RedVTP reads this forward's attention

    @property
    def num_tokens(self) -> int:
        return self.stop - self.start

    @property
    def is_short(self) -> bool:
        """Whether it runs from token ids alone, as TEXT-ONLY forwards and cached steps do."""
        return len(self.visual_rows) == 0

    @property
    def spans(self) -> list[tuple[int, int]]:
        """The numbers of queries and of keys, for each run of rows that attend to the same keys."""
        num_closed = self.closed_prefix - self.start
        if num_closed <= 0:
            return [(self.num_tokens, self.length)]
        return [(num_closed, self.closed_prefix), (self.num_tokens - num_closed, self.length)]

    @property
    def visual_embeddings(self) -> Tensor:
        return self.job.prompt.visual_embeddings[-len(self.visual_rows) :]


class Job:
    """Encodes a request's images, and then plans and records each of its forwards."""

    def __init__(self, loaded: LoadedModel, plan: Plan, tiles: Tiles, arena: Arena | None) -> None:
        self.plan = plan
        self.settings = plan.settings
        self.arena = arena if any(plan.cache_lengths) else None
        self.state = State(plan.settings, Cost(visual_tokens=plan.visual_tokens))
        self.cache: RequestCache | None = None
        self._loaded = loaded
        self._flops = loaded.transformer.config.flop_model
        self._suffix = np.array(plan.settings.suffix, np.int64)
        self._awaits_redvtp = plan.pruning is not None and plan.pruning.method == "redvtp"
        self._probed_attention: Tensor | None = None
        self._paper_flops = 0
        self._baseline_flops = self._flops_of_all_steps()
        prompt, self._executed_flops, self._scoring_flops = encode_prompt(loaded, plan, tiles)
        self._use_prompt(prompt)

    def plan_forward(self, view: View, response: np.ndarray, candidates: np.ndarray) -> ForwardPlan:
        """Return the forward that predicts `candidates`, ascending positions in a block.

        It changes nothing, so a forward that fails can be tried again.
        """
        prompt_ids, positions = self._views[view]
        token_ids = np.concatenate([prompt_ids, response, self._suffix])
        prompt_length = len(prompt_ids)
        length = len(token_ids)
        block = int(candidates[0]) // self.settings.block_length
        start, stop = self._rows_to_run(view, block, prompt_length, length)

        highest_id = int(response.max())
        if highest_id >= self._loaded.transformer.config.embedding_rows:
            raise ValueError(
                f"the model chose token {highest_id}, for which its checkpoint has no embedding"
            )
        visual_rows = _NO_ROWS
        if view == "full" and start < prompt_length:
            visual_rows = self.prompt.visual_positions[self.prompt.visual_positions >= start]
        # With shifted logits, a position is predicted by the row before it. Row 0 predicts itself.
        logit_rows = np.maximum(candidates + (prompt_length - self._loaded.family.logit_shift), 0)
        return ForwardPlan(
            job=self,
            view=view,
            block=block,
            start=start,
            stop=stop,
            prompt_length=prompt_length,
            length=length,
            closed_prefix=prompt_length if self.plan.prefix_lm else 0,
            token_ids=token_ids[start:stop],
            positions=positions[start:stop],
            visual_rows=visual_rows,
            logit_rows=logit_rows,
            is_probed=self._awaits_redvtp and view == "full",
        )

    def commit(self, forward: ForwardPlan, probed_attention: Tensor | None) -> None:
        """Record a forward that has run, before the state advances."""
        flops = self._flops
        if self.cache:
            self.cache.mark_written(forward.view, forward.block, forward.start, forward.stop)
        if probed_attention is not None:
            self._probed_attention = probed_attention
            self._scoring_flops += 2 * flops.layers * probed_attention.numel() * flops.width
        num_pairs = sum(num_queries * num_keys for num_queries, num_keys in forward.spans)
        self._paper_flops += flops.paper_flops(forward.num_tokens, num_pairs)
        self._executed_flops += flops.executed_flops(
            forward.num_tokens, num_pairs, forward.length, len(forward.logit_rows)
        )
        self.state.tokens_run = forward.num_tokens
        self.state.cached = forward.num_tokens < forward.length

    def grow(self, plan: Plan) -> None:
        """Go on with the plan of a longer response. The images are not encoded again."""
        self.plan = plan
        self._use_prompt(self.prompt)
        self._baseline_flops += self._flops_of_all_steps()
        self._probed_attention = None  # it saw none of the new masks, so RedVTP probes again

    def prune_if_due(self) -> None:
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

    def _flops_of_all_steps(self) -> int:
        """Return the paper's cost of `steps` FULL forwards, at the response's present length."""
        return self.settings.steps * self._flops.paper_flops(self.plan.full_length)

    def _rows_to_run(
        self, view: View, block: int, prompt_length: int, length: int
    ) -> tuple[int, int]:
        if self.cache is None:
            return 0, length
        start, stop = self.cache.rows_to_run(view, block, prompt_length, length)
        # With shifted logits, the block's first position is predicted by the row before it.
        block_start = prompt_length + block * self.settings.block_length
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
        if self.arena is not None:
            self.cache = RequestCache(self.arena.views, self.plan, full_length)


def standalone_job(loaded: LoadedModel, plan: Plan) -> Job:
    """Return a job outside any engine, with an arena of its own, for running single forwards."""
    arena = Arena(loaded)
    if any(plan.cache_lengths):
        arena.reserve_exactly(sum(plan.cache_lengths))
    return Job(loaded, plan, plan.read_tiles(), arena)
