"""Which requests are live and which wait: the queue, the budget and the arena."""

import itertools
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from lown.engine.buckets import power_of_two_from
from lown.engine.cache import Arena, bytes_a_token, default_cache_bytes
from lown.engine.graphs import MOST_IDLE_ARENA_BYTES, StepGraphs
from lown.engine.job import Job
from lown.engine.picture_cache import picture_cache
from lown.engine.planning import Plan, Tiles
from lown.errors import check_integer, is_out_of_memory
from lown.models.loaded import LoadedModel

DEFAULT_BATCH_SIZE = 8
_DEFAULT_BATCH_TOKENS = 32768
_READER_THREADS = 4
# Live requests wait this long, once, for the next request's pixels. Small pictures then join at
# the same step in every run, and a large photograph joins when it is ready.
PATIENCE_SECONDS = 0.02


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
        needed = sum(plan.cache_lengths) * bytes_a_token(parts)
        if self.max_cache_bytes and needed > self.max_cache_bytes:
            raise ValueError(
                f"the request's cache takes {needed} bytes: raise max_cache_bytes from "
                f"{self.max_cache_bytes}"
            )


@dataclass(eq=False)
class Ticket:
    """A request, from when it is added until it ends."""

    request_id: int
    plan: Plan
    tiles: Future[Tiles] | None = None  # once they are being read ahead
    has_been_waited_for: bool = False
    job: Job | None = None  # once it is live
    steps_reported: int = 0
    needs_to_be_alone: bool = False  # it has run out of memory with no other in its forward


class Scheduler:
    """Admits requests in their order of arrival, so that a large one is never starved."""

    def __init__(self, parts: LoadedModel, budget: Budget, graphs: StepGraphs | None) -> None:
        self.waiting: deque[Ticket] = deque()
        self.live: dict[Job, Ticket] = {}
        self.arena: Arena | None = None
        self._parts = parts
        self._budget = budget
        self._graphs = graphs
        self._readers = ThreadPoolExecutor(_READER_THREADS, "lown-reader")

    def read_ahead(self) -> None:
        """Start reading the next batch's pixels. With nothing live, `admit` reads the first's."""
        first = 0 if self.live else 1
        for ticket in itertools.islice(self.waiting, first, self._budget.batch_size):
            if ticket.tiles is None and ticket.plan.visuals:
                ticket.tiles = self._readers.submit(ticket.plan.read_tiles)

    def next_to_admit(self) -> Ticket | None:
        if not self.waiting:
            return None
        ticket = self.waiting[0]
        if not self.live or (self._has_room(ticket) and self._is_read(ticket)):
            return ticket
        return None

    def admit(self, ticket: Ticket) -> Job:
        """Encode the first waiting request's images, and make it live."""
        plan = ticket.plan
        tiles = ticket.tiles.result() if ticket.tiles else plan.read_tiles()
        if any(plan.cache_lengths) and not self._arena_suits(ticket):
            self._replace_arena(ticket)
        ticket.job = Job(self._parts, plan, tiles, self.arena)
        ticket.tiles = None
        self.live[ticket.job] = self.waiting.popleft()
        return ticket.job

    def runnable(self) -> list[Job]:
        """A request that needs to be alone is paused until the others have ended."""
        jobs = [job for job, ticket in self.live.items() if not ticket.needs_to_be_alone]
        return jobs or list(self.live)[:1]

    def remove(self, ticket: Ticket) -> None:
        """Take out a live or waiting request, and free its cache."""
        if ticket.job is None:
            self.waiting.remove(ticket)
        else:
            ticket.job.release_cache()
            del self.live[ticket.job]
        if ticket.tiles:
            ticket.tiles.cancel()
            ticket.tiles = None
        if self.arena and not self.live and not self.waiting:
            if self._graphs:
                self._graphs.keep_arena(self.arena)
            self.arena = None

    def isolate(self, ticket: Ticket) -> None:
        """Let a request try again when no other runs.

        One that has reported no step starts again, so that it holds no memory while it waits.
        """
        ticket.needs_to_be_alone = True
        if ticket.steps_reported == 0:
            self.remove(ticket)
            ticket.job = None
            self.waiting.appendleft(ticket)

    def free_unused_memory(self) -> None:
        if self.arena and self.arena.is_empty:
            self.arena = None
        if self._graphs:
            self._graphs.free_memory()
        picture_cache(self._parts).clear()

    def _has_room(self, ticket: Ticket) -> bool:
        budget = self._budget
        together = [ticket, *self.live.values()]
        if len(together) > budget.batch_size or any(each.needs_to_be_alone for each in together):
            return False
        tokens = sum(each.plan.full_length for each in together)
        if tokens > (budget.max_batch_tokens or _DEFAULT_BATCH_TOKENS):
            return False
        if not any(ticket.plan.cache_lengths) or self.arena is None or self.arena.is_empty:
            return True
        return self._arena_suits(ticket)

    def _is_read(self, ticket: Ticket) -> bool:
        self.read_ahead()
        if ticket.tiles is None:  # it has no pixels
            return True
        if not ticket.has_been_waited_for:
            ticket.has_been_waited_for = True
            wait([ticket.tiles], PATIENCE_SECONDS)
        return ticket.tiles.done()

    def _arena_suits(self, ticket: Ticket) -> bool:
        """An arena cannot grow, so one that is far too small is left to empty, and replaced."""
        if self.arena is None or not self.arena.can_allocate(*ticket.plan.cache_lengths):
            return False
        return self._wanted_capacity(ticket) < 2 * self.arena.capacity

    def _wanted_capacity(self, ticket: Ticket) -> int:
        """Tokens for a whole batch like the requests that are known, within the budget."""
        own_need = sum(ticket.plan.cache_lengths)
        batch_size = self._budget.batch_size
        if ticket.needs_to_be_alone or batch_size == 1:
            return own_need
        known = itertools.islice(itertools.chain(self.live.values(), self.waiting), batch_size)
        # A request with no cache counts too: in a shared pass its short view borrows room.
        needs = [sum(each.plan.cache_lengths) or each.plan.text_length for each in known]
        whole_batch = sum(needs) + (batch_size - len(needs)) * max(needs)
        allowed_bytes = self._budget.max_cache_bytes or default_cache_bytes(self._parts.device)
        return max(min(whole_batch, allowed_bytes // bytes_a_token(self._parts)), own_need)

    def _replace_arena(self, ticket: Ticket) -> None:
        self.arena = None  # the old one is empty, and its memory may be needed
        own_need = sum(ticket.plan.cache_lengths)
        capacity = self._wanted_capacity(ticket)
        spare_slots = 1 if self._graphs else 0
        if self._graphs and not ticket.needs_to_be_alone:
            self.arena = self._idle_arena(capacity)
            capacity = self._reusable_capacity(capacity)
        while self.arena is None:
            try:
                self.arena = Arena(self._parts, capacity + spare_slots, bool(spare_slots))
            except (MemoryError, RuntimeError) as error:
                if capacity == own_need or not is_out_of_memory(error):
                    raise
                capacity = max(capacity // 2, own_need)

    def _idle_arena(self, capacity: int) -> Arena | None:
        """The arena of an earlier engine, whose graphs are already captured, if it will do."""
        arena = self._graphs.take_arena() if self._graphs else None
        if arena is None or arena.capacity < capacity:
            return None
        limit = self._budget.max_cache_bytes
        return None if limit and arena.capacity * bytes_a_token(self._parts) > limit else arena

    def _reusable_capacity(self, capacity: int) -> int:
        """Round up an arena that will be kept, so that the next call's request fits it too."""
        tokens = power_of_two_from(capacity + 1)  # with the spare slot
        limit = min(self._budget.max_cache_bytes or MOST_IDLE_ARENA_BYTES, MOST_IDLE_ARENA_BYTES)
        return tokens - 1 if tokens * bytes_a_token(self._parts) <= limit else capacity
