"""One request's KV cache, and which of its rows a forward can skip."""

from lown.decoding.policies import View
from lown.engine.planning import Plan
from lown_kernels import KVViews


class RequestCache:
    """One request's two views in an arena."""

    def __init__(self, views: KVViews, plan: Plan, full_length: int) -> None:
        self._views = views
        self._plan = plan
        self._handle = views.allocate(full_length, plan.cache_lengths[1])
        self._last_block: dict[View, int] = {}  # the block of each view's last forward

    def first_slot(self, view: View) -> int:
        return self._views.span(self._handle, view)[0]

    def rows_to_run(
        self, view: View, block: int, prompt_length: int, length: int
    ) -> tuple[int, int]:
        """Return the start and the stop of the rows that a forward must compute."""
        plan = self._plan
        if view not in self._last_block:
            return 0, length
        # Under prefix_lm the prompt's keys and values never go stale.
        num_exact = prompt_length if plan.prefix_lm else 0
        is_new_block = self._last_block[view] != block
        is_stale = self._views.needs_refresh(self._handle, view, plan.refresh_interval, num_exact)
        if plan.cache is None or is_new_block or is_stale:
            return num_exact, length
        block_start = prompt_length + block * plan.settings.block_length
        block_stop = min(block_start + plan.settings.block_length, length)
        return block_start, block_stop if plan.cache == "dual" else length

    def mark_written(self, view: View, block: int, start: int, stop: int) -> None:
        self._views.mark_written(self._handle, view, start, stop)
        self._last_block[view] = block

    def release(self) -> None:
        self._views.release(self._handle)
