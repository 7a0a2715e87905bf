"""Which requests are live and which wait: the queue and the budget."""

import itertools
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace

from lown.engine.arena import Arena, bytes_per_token
from lown.engine.job import Job
from lown.engine.planning import Plan, Tiles
from lown.errors import check_integer
from lown.models.loaded import LoadedModel

DEFAULT_BATCH_SIZE = 8
_DEFAULT_BATCH_TOKENS = 32768
_READER_THREADS = 4
# Live requests wait this long, once, for the next request's pixels. A request with a small picture
# then joins at the same step in every run, and one with a large photograph joins when it is ready.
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

    def refuse_if_too_large(self, loaded: LoadedModel, plan: Plan) -> None:
        if self.max_batch_tokens and plan.full_length > self.max_batch_tokens:
            raise ValueError(
                f"the request has {plan.full_length} tokens: raise max_batch_tokens from "
                f"{self.max_batch_tokens}"
            )
        needed = sum(plan.cache_lengths) * bytes_per_token(loaded)
        if self.max_cache_bytes and needed > self.max_cache_bytes:
            raise ValueError(
                f"the request's cache takes {needed} bytes: raise max_cache_bytes from "
                f"{self.max_cache_bytes}"
            )

    def with_growth_limited(self, loaded: LoadedModel, plan: Plan) -> Plan:
        """Return the plan with its `max_tokens` lowered to what could run alone."""
        settings = plan.settings
        spare_tokens = settings.max_tokens
        if self.max_batch_tokens:
            spare_tokens = min(spare_tokens, self.max_batch_tokens - plan.full_length)
        num_cached_views = sum(length > 0 for length in plan.cache_lengths)
        if self.max_cache_bytes and num_cached_views:
            spare_rows = self.max_cache_bytes // bytes_per_token(loaded) - sum(plan.cache_lengths)
            spare_tokens = min(spare_tokens, spare_rows // num_cached_views)
        num_additions = max(spare_tokens, 0) // settings.gen_length
        longest = (1 + num_additions) * settings.gen_length
        if longest >= settings.max_tokens:
            return plan
        return replace(plan, settings=replace(settings, max_tokens=longest))


@dataclass(eq=False)
class Ticket:
    """A request, from when it is added until it ends."""

    request_id: int
    plan: Plan
    tiles: Future[Tiles] | None = None  # set once they are being read ahead
    has_been_waited_for: bool = False
    job: Job | None = None  # set once it has been live
    steps_reported: int = 0
    needs_to_be_alone: bool = False  # it has run out of memory in a pass of its own


class Scheduler:
    """Admits requests in their order of arrival, so that a large one is never starved."""

    def __init__(self, loaded: LoadedModel, budget: Budget, arena: Arena) -> None:
        self.waiting: deque[Ticket] = deque()
        self.live: dict[Job, Ticket] = {}
        self._loaded = loaded
        self._budget = budget
        self._arena = arena
        self._readers = ThreadPoolExecutor(_READER_THREADS, "lown-reader")

    def read_ahead(self) -> None:
        """Start reading the pixels of the next batch of requests."""
        # With no request live, `admit` is about to read the first one's itself.
        first = 0 if self.live else 1
        for ticket in itertools.islice(self.waiting, first, self._budget.batch_size):
            if ticket.job is None and ticket.tiles is None and ticket.plan.visuals:
                ticket.tiles = self._readers.submit(ticket.plan.read_tiles)

    def next_to_admit(self) -> Ticket | None:
        """Return the first waiting request, if it can join now."""
        if not self.waiting:
            return None
        ticket = self.waiting[0]
        if not self.live or (self._has_room(ticket) and self._wait_for_pixels(ticket)):
            return ticket
        return None

    def admit(self, ticket: Ticket) -> None:
        """Make the first waiting request live. The first time, that encodes its images.

        It goes on waiting if the device turns out to lack the memory for the arena to grow.
        """
        plan = ticket.plan
        if ticket.job is None:
            tiles = ticket.tiles.result() if ticket.tiles else plan.read_tiles()
        if not self._make_room_for_cache(ticket):
            return
        if ticket.job is None:
            ticket.job = Job(self._loaded, plan, tiles, self._arena)
            ticket.tiles = None
        else:
            ticket.job.grow(plan)
        self.live[ticket.job] = self.waiting.popleft()

    def requeue_grown(self) -> None:
        """Put the requests whose responses have grown at the head of the queue.

        They need more room, and so are admitted again. While they wait they hold no cache, which
        their next block would have rebuilt anyway.
        """
        for job, ticket in reversed(list(self.live.items())):
            length = len(job.state.response)
            if length > job.plan.response_length:
                ticket.plan = ticket.plan.grown_to(length)
                job.release_cache()
                self.waiting.appendleft(self.live.pop(job))

    def runnable(self) -> list[Job]:
        """Return the live jobs. One that needs to be alone is paused until the others end."""
        jobs = [job for job, ticket in self.live.items() if not ticket.needs_to_be_alone]
        return jobs or list(self.live)[:1]

    def remove(self, ticket: Ticket) -> None:
        """Take out a live or waiting request, and free its cache."""
        if ticket.job:
            ticket.job.release_cache()
        if ticket.job in self.live:
            del self.live[ticket.job]
        else:
            self.waiting.remove(ticket)
        if ticket.tiles:
            ticket.tiles.cancel()
            ticket.tiles = None
        if not self.live and not self.waiting:
            self._arena.put_away()

    def isolate(self, ticket: Ticket) -> None:
        """Let a request try again when no other runs.

        One that has reported no step starts again, so that it holds no memory while it waits.
        """
        ticket.needs_to_be_alone = True
        if ticket.steps_reported == 0:
            self.remove(ticket)
            ticket.job = None
            self.waiting.appendleft(ticket)

    def _has_room(self, ticket: Ticket) -> bool:
        budget = self._budget
        together = [ticket, *self.live.values()]
        if len(together) > budget.batch_size or any(each.needs_to_be_alone for each in together):
            return False
        tokens = sum(each.plan.full_length for each in together)
        if tokens > (budget.max_batch_tokens or _DEFAULT_BATCH_TOKENS):
            return False
        cache_tokens = sum(ticket.plan.cache_lengths)
        return cache_tokens == 0 or self._arena.can_make_room(cache_tokens)

    def _wait_for_pixels(self, ticket: Ticket) -> bool:
        """Return whether a request's pixels have been read. The first call waits a moment."""
        self.read_ahead()
        if ticket.tiles is None:  # it has no pixels, or they are encoded already
            return True
        if not ticket.has_been_waited_for:
            ticket.has_been_waited_for = True
            wait([ticket.tiles], PATIENCE_SECONDS)
        return ticket.tiles.done()

    def _make_room_for_cache(self, ticket: Ticket) -> bool:
        cache_tokens = sum(ticket.plan.cache_lengths)
        if cache_tokens == 0:
            return True
        if ticket.needs_to_be_alone:
            self._arena.reserve_exactly(cache_tokens)
            return True
        return self._arena.make_room(cache_tokens, self._cache_tokens_of_a_batch())

    def _cache_tokens_of_a_batch(self) -> int:
        """Return the tokens of cache for a whole batch like the requests that are known."""
        batch_size = self._budget.batch_size
        known = itertools.islice(itertools.chain(self.live.values(), self.waiting), batch_size)
        # A request with no cache counts too: in a shared pass its short view borrows room.
        needs = [sum(each.plan.cache_lengths) or each.plan.text_length for each in known]
        return sum(needs) + (batch_size - len(needs)) * max(needs)
