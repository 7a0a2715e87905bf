"""Continuous batching: finished requests leave and waiting ones join, within a budget."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch

from lown.decoding.loop import iterate
from lown.decoding.state import State
from lown.engine.job import Job
from lown.engine.planning import Plan
from lown.engine.runner import PackedRunner
from lown.errors import INPUT_ERRORS, check_integer, explain_out_of_memory
from lown.models.loaded import LoadedModel
from lown_kernels import KVViews

DEFAULT_BATCH_SIZE = 8
_DEFAULT_BATCH_TOKENS = 32768
_DEFAULT_CPU_CACHE_BYTES = 4 * 2**30
_WHAT_TO_LOWER = (
    "lower batch_size, max_batch_tokens, max_cache_bytes, gen_length or max_frames, or use "
    "image_mode 'pad'"
)


@dataclass(frozen=True)
class Budget:
    """Limits on the live requests together. A default never refuses a request that is alone."""

    batch_size: int = DEFAULT_BATCH_SIZE
    max_batch_tokens: int | None = None
    max_cache_bytes: int | None = None

    def __post_init__(self) -> None:
        check_integer("batch_size", self.batch_size, 1)
        for name in ("max_batch_tokens", "max_cache_bytes"):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), 1)

    def refuse_if_too_large(self, parts: LoadedModel, plan: Plan) -> None:
        if self.max_batch_tokens and plan.full_length > self.max_batch_tokens:
            raise ValueError(
                f"the request has {plan.full_length} tokens: raise max_batch_tokens from "
                f"{self.max_batch_tokens}"
            )
        needed = sum(plan.cache_lengths) * _cache_bytes_a_token(parts)
        if self.max_cache_bytes and needed > self.max_cache_bytes:
            raise ValueError(
                f"the request's cache takes {needed} bytes: raise max_cache_bytes from "
                f"{self.max_cache_bytes}"
            )


def _cache_bytes_a_token(parts: LoadedModel) -> int:
    widths = parts.transformer.config.widths
    return 2 * widths.layers * widths.kv_width * parts.dtype.itemsize


def make_views(parts: LoadedModel, plans: Mapping[int, Plan], budget: Budget) -> KVViews | None:
    """An arena for the largest requests that can be live at once, if any needs one."""
    needs = sorted((sum(plan.cache_lengths) for plan in plans.values()), reverse=True)
    if not any(needs):
        return None
    allowed = budget.max_cache_bytes or _DEFAULT_CPU_CACHE_BYTES
    if budget.max_cache_bytes is None and parts.device.type == "cuda":
        unused = torch.cuda.memory_reserved(parts.device) - torch.cuda.memory_allocated(
            parts.device
        )
        allowed = (torch.cuda.mem_get_info(parts.device)[0] + unused) // 2
    capacity = min(
        sum(needs[: budget.batch_size]), max(allowed // _cache_bytes_a_token(parts), needs[0])
    )
    config = parts.transformer.config
    return KVViews(
        config.layers,
        config.kv_heads,
        config.head_dim,
        capacity,
        dtype=parts.dtype,
        device=parts.device,
    )


def run_batches(
    parts: LoadedModel,
    plans: Mapping[int, Plan],
    budget: Budget,
    on_step: Callable[[State], None] | None = None,
) -> Iterator[tuple[int, State | Exception]]:
    """Yield each request's index and final state, or its error, as soon as it has one."""
    with explain_out_of_memory(_WHAT_TO_LOWER):
        views = make_views(parts, plans, budget)
    runner, waiting = PackedRunner(parts), deque(plans)
    live: dict[State, int] = {}

    def fits(plan: Plan) -> bool:
        tokens = plan.full_length + sum(plans[index].full_length for index in live.values())
        if len(live) >= budget.batch_size or (
            live and tokens > (budget.max_batch_tokens or _DEFAULT_BATCH_TOKENS)
        ):
            return False
        return (
            views is None or not any(plan.cache_lengths) or views.can_allocate(*plan.cache_lengths)
        )

    while waiting or live:
        # In order of arrival, so that a large request is never starved.
        while waiting and fits(plans[waiting[0]]):
            index, started = waiting.popleft(), time.perf_counter()
            try:
                with torch.inference_mode(), explain_out_of_memory(_WHAT_TO_LOWER):
                    job = Job(parts, plans[index], views)
            except INPUT_ERRORS as error:
                yield index, error
            else:
                job.state.cost.seconds = time.perf_counter() - started
                runner.jobs[job.state], live[job.state] = job, index

        if running := [state for state in live if not state.done]:
            steps = [len(state.trace) for state in running]
            with torch.inference_mode(), explain_out_of_memory(_WHAT_TO_LOWER):
                iterate(running, runner)
            for state, before in zip(running, steps, strict=True):
                if on_step and len(state.trace) > before:
                    on_step(state)
        for state in [state for state in live if state.done]:
            runner.jobs.pop(state).finish()
            yield live.pop(state), state.error or state


def run_alone(parts: LoadedModel, plan: Plan, on_step: Callable[[State], None]) -> State:
    """One request's final state. Its error is raised."""
    ((_, outcome),) = run_batches(parts, {0: plan}, Budget(1), on_step)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
