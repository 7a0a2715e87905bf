"""The arena of keys and values, and which of a request's rows its cache lets a forward skip."""

import torch

from lown.decoding.policies import View
from lown.decoding.state import State
from lown.devices import free_bytes
from lown.engine.planning import Plan
from lown.models.loaded import LoadedModel
from lown_kernels import KVViews

_DEFAULT_HOST_CACHE_BYTES = 4 * 2**30


def bytes_a_token(parts: LoadedModel) -> int:
    return parts.transformer.config.cached_values_a_token * parts.dtype.itemsize


def default_cache_bytes(device: torch.device) -> int:
    """Half of what a GPU has free, if it has memory of its own."""
    free = free_bytes(device) if device.type == "cuda" else None
    return _DEFAULT_HOST_CACHE_BYTES if free is None else free // 2


class Arena(KVViews):
    """The caches of one engine's live requests.

    For CUDA graphs, one of its `tokens` is a spare slot, which padding rows write to.
    """

    def __init__(self, parts: LoadedModel, tokens: int, with_spare_slot: bool = False) -> None:
        config = parts.transformer.config
        sizes = (config.layers, config.kv_heads, config.head_dim)
        super().__init__(*sizes, tokens, dtype=parts.dtype, device=parts.device)
        self.spare_slot = self.span(self.allocate(1, 0), "full")[0] if with_spare_slot else None
        self.capacity = self.free_tokens

    @property
    def is_empty(self) -> bool:
        return self.free_tokens == self.capacity

    def free_range(self, tokens: int) -> int:
        """The start of that many unused tokens, which stay unused until the next `allocate`."""
        handle = self.allocate(tokens, 0)
        start, _ = self.span(handle, "full")
        self.release(handle)
        return start


class RequestCache:
    """One request's two views in an arena."""

    def __init__(self, arena: Arena, plan: Plan, full_length: int) -> None:
        self.arena = arena
        self._plan = plan
        self._handle = arena.allocate(full_length, plan.cache_lengths[1])
        self._written_in_block: dict[View, int] = {}

    def first_slot(self, view: View) -> int:
        return self.arena.span(self._handle, view)[0]

    def rows_to_run(self, state: State, prompt_length: int, length: int) -> tuple[int, int]:
        """The start and the stop of the due view's rows that must be computed. Changes nothing."""
        plan = self._plan
        view = state.view
        if view not in self._written_in_block:
            return 0, length
        # Under prefix_lm the prompt's keys and values never go stale.
        exact_rows = prompt_length if plan.prefix_lm else 0
        if (
            plan.cache is None
            or self._written_in_block[view] != state.block
            or self.arena.needs_refresh(self._handle, view, plan.refresh_interval, exact_rows)
        ):
            return exact_rows, length
        block_start, block_end = state.block_span
        stop = prompt_length + block_end if plan.cache == "dual" else length
        return prompt_length + block_start, stop

    def mark_written(self, state: State, start: int, stop: int) -> None:
        self.arena.mark_written(self._handle, state.view, start, stop)
        self._written_in_block[state.view] = state.block

    def release(self) -> None:
        self.arena.release(self._handle)
