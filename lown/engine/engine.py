"""`lown.Engine`: requests join and leave a running batch, one iteration at a time."""

import threading
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from lown.decoding.result import Result, Step
from lown.engine.answer_format import misfit
from lown.engine.answer_text import result_with_text
from lown.engine.arena import Arena
from lown.engine.budget import DEFAULT_BATCH_SIZE, Budget
from lown.engine.graphs import StepGraphs
from lown.engine.planning import Plan, Tiles, make_plan
from lown.engine.runner import Runner, decoding_mode
from lown.engine.scheduler import Scheduler
from lown.engine.sequence import Sequence
from lown.models.loaded import LoadedModel
from lown.request import Request


class SharedModel(Protocol):
    """What an engine uses of a `lown.Model`."""

    parts: LoadedModel
    graphs: StepGraphs | None


@dataclass(frozen=True)
class Event:
    """What one iteration did for one request. Its last event has a result or an error."""

    request_id: int
    step: Step | None = None  # None if the iteration unmasked no token
    result: Result | None = None
    error: Exception | None = None
    # This comes with each step. It ends at any stop, and mask ids mark what is still to come.
    response: list[int] | None = None


@dataclass(frozen=True)
class Stats:
    """What an engine holds now, and the work that it has done since it was made."""

    live: int
    waiting: int
    cache_bytes: int  # the memory that is reserved for KV caches
    passes: int  # runs of the transformer. Requests that run together share one
    full_forwards: int  # summed over requests, aborted ones included
    text_forwards: int


class Engine:
    """Decodes many requests together. They may be added and aborted at any time, from any thread.

    A failure stays with its request. Several engines may share a model.

    Args:
        model: from `lown.load`.
        batch_size: the most requests that are live at once.
        max_batch_tokens: the most tokens in their FULL views together; 32,768 by default.
        max_cache_bytes: the most memory for their KV caches; by default half of what a GPU has
            free, or 4 GiB on the CPU.
        favour_short: give short requests further steps of their own, so that they do not go at
            the pace of a much longer one.

    Example:
        >>> import lown
        >>> engine = lown.Engine(lown.load("demo", "cpu"))
        >>> request_id = engine.add(lown.Request("What do you see?", gen_length=4, stop=[]))
        >>> while len(engine):
        ...     for event in engine.step():
        ...         if event.result:
        ...             print(event.request_id == request_id, event.result.finish_reason)
        True length
    """

    def __init__(
        self,
        model: SharedModel,
        batch_size: int = DEFAULT_BATCH_SIZE,
        max_batch_tokens: int | None = None,
        max_cache_bytes: int | None = None,
        *,
        favour_short: bool = False,
    ) -> None:
        self._loaded = model.parts
        self._budget = Budget(batch_size, max_batch_tokens, max_cache_bytes)
        self._arena = Arena(self._loaded, max_cache_bytes, model.graphs)
        self._scheduler = Scheduler(
            self._loaded, self._budget, self._arena, model.graphs, favour_short
        )
        self._runner = Runner(self._loaded, self._arena, model.graphs)
        self._next_id = 0
        self._events: list[Event] = []  # kept here, so that an interrupted step loses none
        self._lock = threading.RLock()
        self._next_in_line = threading.Lock()

    def __len__(self) -> int:
        """Return the number of live and waiting requests."""
        return len(self._scheduler.sequences)

    @property
    def stats(self) -> Stats:
        with self._exclusive():
            return Stats(
                live=len(self._scheduler.live),
                waiting=len(self._scheduler.waiting),
                cache_bytes=self._arena.reserved_bytes,
                passes=self._runner.num_passes,
                full_forwards=self._runner.num_forwards["full"],
                text_forwards=self._runner.num_forwards["text"],
            )

    def add(self, request: Request) -> int:
        """Check a request, put it in the queue, and return its id. A bad request raises here."""
        return self.add_plan(self.plan(request))

    def plan(self, request: Request) -> Plan:
        """Check, tokenise and size a request: the first half of `add`. It waits for no step.

        A new format is compiled here, and the engine's steps go on meanwhile.
        """
        plan = make_plan(self._loaded, request)
        self._budget.refuse_if_too_large(self._loaded, plan)
        if plan.format:
            limited = self._budget.with_growth_limited(self._loaded, plan).settings
            plan.format.check_room(limited.max_tokens, "max_batch_tokens or max_cache_bytes")
        return plan

    def add_plan(self, plan: Plan, tiles: Tiles | None = None) -> int:
        """Queue a plan, and return its id: the second half of `add`.

        Give `tiles` if `plan.read_tiles()` has already been called.
        """
        plan = self._budget.with_growth_limited(self._loaded, plan)
        with self._exclusive():
            sequence = Sequence(self._loaded, plan, self._next_id)
            if tiles is not None:
                sequence.tiles = Future()
                sequence.tiles.set_result(tiles)
            self._next_id += 1
            self._scheduler.add(sequence)
        return sequence.request_id

    def step(self, *, only: Collection[int] | None = None) -> list[Event]:
        """Admit the requests that fit, run one forward for each live one, and return the events.

        A request whose TEXT-ONLY forward certified too little unmasks nothing, and has no event.
        With `only`, the requests with other ids sit this step out.
        """
        with self._exclusive(), decoding_mode(self._loaded):
            for batch in self._scheduler.schedule(only):
                try:
                    outputs = self._runner.run(batch)
                except Exception as error:  # whatever it is, the other requests go on
                    self._scheduler.retry_or_fail(batch, error)
                    continue
                for sequence, output in zip(batch, outputs, strict=True):
                    sequence.advance(output)
            for sequence in self._scheduler.with_news():
                self._report(sequence)
            events, self._events = self._events, []
        return events

    def abort(self, request_id: int) -> bool:
        """Drop a request and free its cache, with no event. Returns false if it had ended."""
        with self._exclusive():
            if request_id not in range(self._next_id):
                raise ValueError(f"this engine has given no request the id {request_id!r}")
            sequence = self._scheduler.sequences.get(request_id)
            if sequence is not None:
                self._scheduler.remove(sequence)
            return sequence is not None

    def close(self) -> None:
        """Abort every request."""
        with self._exclusive():
            for sequence in list(self._scheduler.sequences.values()):
                self._scheduler.remove(sequence)

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        # Python's locks are not fair, so a loop of steps would take the lock straight back and
        # starve other threads. A thread that waits holds `_next_in_line`, which stops that.
        with self._next_in_line:
            self._lock.acquire()
        try:
            yield
        finally:
            self._lock.release()

    def _report(self, sequence: Sequence) -> None:
        """Make an event of a sequence's new step and of its end, and remove it if it has ended."""
        state = sequence.state
        error = sequence.error or state.error
        step = response = result = None
        if state.done and not error:
            sequence.fill_in_cost()
            result = result_with_text(self._loaded, state)
            error = misfit(sequence.plan.format, result.text)
        if error or result:
            self._scheduler.remove(sequence)
        if error:
            self._events.append(Event(sequence.request_id, error=error))
            return
        if len(state.trace) > sequence.steps_reported:
            sequence.steps_reported = len(state.trace)
            step = state.trace[-1].copy()
            response = state.response[: state.answer_end].tolist()
        self._events.append(Event(sequence.request_id, step, result, response=response))
