"""The object that `lown.load` returns."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from lown.decoding.result import Result, Step
from lown.decoding.state import State
from lown.errors import INPUT_ERRORS
from lown.models.answer_text import result_with_text
from lown.models.batching import DEFAULT_BATCH_SIZE, Budget, run_alone, run_batches
from lown.models.parts import Parts
from lown.models.planning import Plan, make_plan
from lown.request import Prompt, Request


class Model:
    """A loaded model. It holds no decoding state, so threads may share it."""

    def __init__(self, name: str, parts: Parts, revision: str | None = None) -> None:
        self.name = name
        self.revision = revision
        self.parts = parts

    @property
    def family(self) -> str:
        return self.parts.family.name

    @property
    def device(self) -> torch.device:
        return self.parts.device

    @property
    def dtype(self) -> torch.dtype:
        return self.parts.dtype

    @property
    def backend(self) -> str:
        return self.parts.backend

    @property
    def mask_id(self) -> int:
        return self.parts.mask_id

    def __repr__(self) -> str:
        return (
            f"<lown.Model {self.name} ({self.family}) on {self.device}, {self.dtype}, "
            f"{self.backend}>"
        )

    def generate(
        self,
        prompt: Prompt,
        images: Any = None,
        *,
        on_step: Callable[[list[int], list[Step]], None] | None = None,
        **options: Any,
    ) -> Result:
        """Answer one request; `options` are the fields of `Request`.

        After each step, `on_step` gets the response up to any stop, masks included, and the trace.
        """

        def report(state: State) -> None:
            if on_step:
                on_step(state.response[: state.stop_at].tolist(), state.trace)

        plan = make_plan(self.parts, Request(prompt, images, **options))
        return result_with_text(self.parts, run_alone(self.parts, plan, report))

    def generate_batch(
        self,
        requests: Iterable[Request],
        batch_size: int = DEFAULT_BATCH_SIZE,
        *,
        max_batch_tokens: int | None = None,
        max_cache_bytes: int | None = None,
    ) -> list[Result]:
        """Answer many requests, in their order. The first bad one raises; see `generate_stream`.

        Args:
            batch_size: the most requests that are live at once.
            max_batch_tokens: the most tokens in their FULL views together; 32,768 by default.
            max_cache_bytes: the most memory for their KV caches; by default half of what a GPU
                has free, or 4 GiB on the CPU.
        """
        results = {}
        stream = self.generate_stream(
            requests, batch_size, max_batch_tokens=max_batch_tokens, max_cache_bytes=max_cache_bytes
        )
        for index, outcome in stream:
            if isinstance(outcome, Exception):
                kind = type(outcome) if isinstance(outcome, OSError) else ValueError
                raise kind(f"request {index}: {outcome}") from outcome
            results[index] = outcome
        return [results[index] for index in range(len(results))]

    def generate_stream(
        self,
        requests: Iterable[Request],
        batch_size: int = DEFAULT_BATCH_SIZE,
        *,
        max_batch_tokens: int | None = None,
        max_cache_bytes: int | None = None,
    ) -> Iterator[tuple[int, Result | Exception]]:
        """Yield each request's index with its result, or its error, as it finishes.

        Every request is checked before any runs, so refusals come first.
        """
        budget = Budget(batch_size, max_batch_tokens, max_cache_bytes)
        plans: dict[int, Plan] = {}
        for index, request in enumerate(requests):
            try:
                plan = make_plan(self.parts, request)
                budget.refuse_if_too_large(self.parts, plan)
            except INPUT_ERRORS as error:
                yield index, error
            else:
                plans[index] = plan
        for index, outcome in run_batches(self.parts, plans, budget):
            yield (
                index,
                outcome
                if isinstance(outcome, Exception)
                else result_with_text(self.parts, outcome),
            )
