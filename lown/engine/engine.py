"""`lown.Engine`: requests join and leave a running batch, one iteration at a time."""

import threading
import time
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from lown.decoding.loop import iterate
from lown.decoding.result import Result, Step
from lown.engine.answer_text import result_with_text
from lown.engine.arena import Arena
from lown.engine.graphs import StepGraphs
from lown.engine.job import ForwardPlan, Job
from lown.engine.picture_cache import picture_cache
from lown.engine.planning import Plan, Tiles, make_plan
from lown.engine.runner import PackedForward, decoding_mode, group_into_passes
from lown.engine.scheduler import DEFAULT_BATCH_SIZE, Budget, Scheduler, Ticket
from lown.errors import OutOfMemoryError, explain_out_of_memory
from lown.models.loaded import LoadedModel
from lown.request import Request

_WHAT_TO_LOWER = (
    "lower batch_size, max_batch_tokens, max_cache_bytes, max_tokens, gen_length, max_frames or "
    "max_pixels, or use image_mode 'pad'"
)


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
    ) -> None:
        self._loaded = model.parts
        self._graphs = model.graphs
        self._budget = Budget(batch_size, max_batch_tokens, max_cache_bytes)
        self._arena = Arena(self._loaded, max_cache_bytes, self._graphs)
        self._scheduler = Scheduler(self._loaded, self._budget, self._arena)
        self._tickets: dict[int, Ticket] = {}
        self._next_id = 0
        self._events: list[Event] = []  # kept here, so that an interrupted step loses none
        self._max_forwards_per_pass = batch_size  # lowered when a pass fails
        self._num_passes = 0
        self._forward_counts = {"full": 0, "text": 0}
        self._lock = threading.RLock()
        self._next_in_line = threading.Lock()

    def __len__(self) -> int:
        """Return the number of live and waiting requests."""
        return len(self._tickets)

    @property
    def stats(self) -> Stats:
        with self._exclusive():
            return Stats(
                live=len(self._scheduler.live),
                waiting=len(self._scheduler.waiting),
                cache_bytes=self._arena.reserved_bytes,
                passes=self._num_passes,
                full_forwards=self._forward_counts["full"],
                text_forwards=self._forward_counts["text"],
            )

    def add(self, request: Request) -> int:
        """Check a request, put it in the queue, and return its id. A bad request raises here."""
        return self.add_plan(self.plan(request))

    def plan(self, request: Request) -> Plan:
        """Check, tokenise and size a request: the first half of `add`. It waits for no step."""
        plan = make_plan(self._loaded, request)
        self._budget.refuse_if_too_large(self._loaded, plan)
        return plan

    def add_plan(self, plan: Plan, tiles: Tiles | None = None) -> int:
        """Queue a plan, and return its id: the second half of `add`.

        Give `tiles` if `plan.read_tiles()` has already been called.
        """
        plan = self._budget.with_growth_limited(self._loaded, plan)
        with self._exclusive():
            ticket = Ticket(self._next_id, plan)
            if tiles is not None:
                ticket.tiles = Future()
                ticket.tiles.set_result(tiles)
            self._next_id += 1
            self._tickets[ticket.request_id] = ticket
            self._scheduler.waiting.append(ticket)
            self._scheduler.read_ahead()
        return ticket.request_id

    def step(self, *, only: Collection[int] | None = None) -> list[Event]:
        """Admit the requests that fit, run one forward for each live one, and return the events.

        A request whose TEXT-ONLY forward certified too little unmasks nothing, and has no event.
        With `only`, the requests with other ids sit this step out.
        """
        with self._exclusive(), decoding_mode(self._loaded):
            self._admit_waiting()
            jobs = self._scheduler.runnable()
            if only is not None:
                jobs = [job for job in jobs if self._scheduler.live[job].request_id in only]
            self._run_forwards(jobs)
            events, self._events = self._events, []
        return events

    def abort(self, request_id: int) -> bool:
        """Drop a request and free its cache, with no event. Returns false if it had ended."""
        with self._exclusive():
            if request_id not in range(self._next_id):
                raise ValueError(f"this engine has given no request the id {request_id!r}")
            ticket = self._tickets.get(request_id)
            if ticket is not None:
                self._remove(ticket)
            return ticket is not None

    def close(self) -> None:
        """Abort every request."""
        with self._exclusive():
            for ticket in list(self._tickets.values()):
                self._remove(ticket)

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

    def _admit_waiting(self) -> None:
        scheduler = self._scheduler
        scheduler.requeue_grown()
        while ticket := scheduler.next_to_admit():
            if ticket.needs_to_be_alone:
                self._free_unused_memory()
            started = time.perf_counter()
            if error := _attempt(partial(scheduler.admit, ticket)):
                self._fail(ticket, error)
            elif ticket.job in scheduler.live:
                ticket.job.state.cost.seconds += time.perf_counter() - started
                self._report(ticket.job)  # a draft with no holes is done already
        scheduler.read_ahead()

    def _run_forwards(self, jobs: Sequence[Job]) -> None:
        forwards: list[ForwardPlan] = []

        def add_forward(job: Job) -> None:
            job.prune_if_due()
            state = job.state
            forwards.append(job.plan_forward(state.view, state.response, state.candidates))

        for job in jobs:
            ticket = self._scheduler.live[job]
            if ticket.needs_to_be_alone:
                self._free_unused_memory()
            if job.state.done:  # Ctrl-C came between its last forward and its report
                self._report(job)
            elif error := _attempt(partial(add_forward, job)):
                self._fail(ticket, error)
        for group in group_into_passes(self._loaded, forwards, self._arena):
            self._run_group(group)

    def _run_group(self, forwards: list[ForwardPlan]) -> None:
        """Run the forwards in one pass. After a failure, run fewer, until one fails alone."""
        while forwards:
            together = forwards[: self._max_forwards_per_pass]
            error = _attempt(partial(self._run_pass, together))
            if error and len(together) > 1:
                self._max_forwards_per_pass = len(together) // 2
                continue
            forwards = forwards[len(together) :]
            if error:
                self._max_forwards_per_pass = self._budget.batch_size
                self._fail(self._scheduler.live[together[0].job], error)
                continue
            for forward in together:
                self._report(forward.job)

    def _run_pass(self, forwards: Sequence[ForwardPlan]) -> None:
        states = [forward.job.state for forward in forwards]
        # A request that is short of memory has none to spare for graphs.
        is_short_of_memory = self._scheduler.live[forwards[0].job].needs_to_be_alone
        graphs = None if is_short_of_memory else self._graphs
        iterate(states, PackedForward(self._loaded, forwards, self._arena, graphs))
        self._num_passes += 1
        for forward in forwards:
            self._forward_counts[forward.view] += 1

    def _report(self, job: Job) -> None:
        """Make an event of the job's new step and of its end, if it has either."""
        ticket = self._scheduler.live[job]
        state = job.state
        if state.error:
            self._fail(ticket, state.error)
            return
        step = response = result = None
        if len(state.trace) > ticket.steps_reported:
            ticket.steps_reported = len(state.trace)
            step = state.trace[-1].copy()
            response = state.response[: state.answer_end].tolist()
        if state.done:
            job.fill_in_cost()
            result = result_with_text(self._loaded, state)
            self._remove(ticket)
        if step or result:
            self._events.append(Event(ticket.request_id, step, result, response=response))

    def _fail(self, ticket: Ticket, error: Exception) -> None:
        """End a request with an error, or let it try once more if it ran out of memory.

        Other requests may hold the memory that it lacked, so it tries again when it is alone.
        """
        if isinstance(error, OutOfMemoryError) and not ticket.needs_to_be_alone:
            self._scheduler.isolate(ticket)
        else:
            self._remove(ticket)
            self._events.append(Event(ticket.request_id, error=error))

    def _free_unused_memory(self) -> None:
        self._arena.free_unused_memory()
        if self._graphs:
            self._graphs.free_memory()
        picture_cache(self._loaded).clear()

    def _remove(self, ticket: Ticket) -> None:
        self._scheduler.remove(ticket)
        del self._tickets[ticket.request_id]
        # With one request fewer, a larger pass may fit again.
        self._max_forwards_per_pass = min(2 * self._max_forwards_per_pass, self._budget.batch_size)


def _attempt(work: Callable[[], object]) -> Exception | None:
    """Do the work, and return its error if it has one."""
    try:
        with explain_out_of_memory(_WHAT_TO_LOWER):
            work()
    except Exception as error:  # whatever it is, the other requests go on
        # A traceback would keep the failed forward's tensors in memory.
        traceback.clear_frames(error.__traceback__)
        if isinstance(error, OutOfMemoryError) and error.__cause__:
            error.__cause__.__traceback__ = None
        return error
    return None
