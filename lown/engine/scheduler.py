"""Who runs, and with whom: the queue, the passes of each step, and what follows a failure."""

import itertools
import time
import traceback
from collections import deque
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor, wait

from lown.engine.arena import Arena
from lown.engine.budget import DEFAULT_BATCH_TOKENS, Budget
from lown.engine.graphs import StepGraphs
from lown.engine.packing import num_uncached_tokens
from lown.engine.picture_cache import picture_cache
from lown.engine.sequence import Sequence
from lown.errors import OutOfMemoryError, is_out_of_memory
from lown.models.loaded import LoadedModel

_READER_THREADS = 4
# Live requests wait this long, once, for the next request's small pictures, so that it joins at the
# same step in every run. One with a large photograph joins when it is ready.
PATIENCE_SECONDS = 0.02
_MAX_PIXELS_TO_WAIT_FOR = 2**20
_SHORT_RATIO = 3  # a request is short if another is at least this many times as long
_SHORT_TIME_SHARE = 0.5  # after a step of all the requests, short ones get this share of its time
_OUT_OF_MEMORY = (
    "out of memory: lower batch_size, max_batch_tokens, max_cache_bytes, max_tokens, gen_length, "
    "max_frames or max_pixels, or use image_mode 'pad'"
)


class Scheduler:
    """Admits requests in their order of arrival, so that a large one is never starved."""

    def __init__(
        self,
        loaded: LoadedModel,
        budget: Budget,
        arena: Arena,
        graphs: StepGraphs | None,
        favour_short: bool,
    ) -> None:
        self.sequences: dict[int, Sequence] = {}  # by request id, until their ends are reported
        self.waiting: deque[Sequence] = deque()
        self.live: list[Sequence] = []
        self._failed: list[Sequence] = []
        self._groups: deque[list[Sequence]] = deque()  # what this step has still to run
        self._max_pass_size = budget.batch_size  # lowered when a pass fails
        self._favours_short = favour_short
        self._seconds_for_short = 0.0
        self._loaded = loaded
        self._budget = budget
        self._arena = arena
        self._graphs = graphs
        self._readers = ThreadPoolExecutor(_READER_THREADS, "lown-reader")

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.request_id] = sequence
        self.waiting.append(sequence)
        self._read_ahead()

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence, and free its cache."""
        self._take_out(sequence)
        del self.sequences[sequence.request_id]
        # With one request fewer, a larger pass may fit again.
        self._max_pass_size = min(2 * self._max_pass_size, self._budget.batch_size)

    def schedule(self, only: Collection[int] | None) -> Iterator[list[Sequence]]:
        """Admit the requests that fit, and yield the batches of one step. Each is one pass."""
        started = time.perf_counter()
        self._requeue_grown()
        self._admit_waiting()

        chosen = [each for each in self._runnable() if only is None or each.request_id in only]
        short = self._short_ones(chosen) if self._seconds_for_short > 0 else []
        self._groups = deque(self._group_into_passes(self._prepared(short or chosen)))
        while self._groups:
            group = self._groups.popleft()
            if rest := group[self._max_pass_size :]:
                self._groups.appendleft(rest)
            yield group[: self._max_pass_size]

        # The long requests keep at least two thirds of the time.
        seconds = time.perf_counter() - started
        if short:
            self._seconds_for_short -= seconds
        elif self._favours_short:
            self._seconds_for_short = _SHORT_TIME_SHARE * seconds

    def retry_or_fail(self, batch: list[Sequence], error: Exception) -> None:
        """After a pass has failed, run fewer together in this step, until one fails alone."""
        if len(batch) > 1:
            self._max_pass_size = len(batch) // 2
            self._groups.appendleft(batch)
        else:
            self._max_pass_size = self._budget.batch_size
            self._fail(batch[0], error)

    def with_news(self) -> list[Sequence]:
        """Return the sequences that have a step or an end to report."""
        return [sequence for sequence in (*self._failed, *self.live) if sequence.has_news]

    # The queue.

    def _requeue_grown(self) -> None:
        """Put the sequences whose responses have grown at the head of the queue.

        They need more room, and so are admitted again. While they wait they hold no cache, which
        their next block would have rebuilt anyway.
        """
        for sequence in self.live[::-1]:
            if sequence.has_outgrown_its_plan and not sequence.has_news:
                sequence.plan = sequence.plan.grown_to(len(sequence.state.response))
                sequence.release_cache()
                self.live.remove(sequence)
                self.waiting.appendleft(sequence)

    def _admit_waiting(self) -> None:
        while self.waiting:
            sequence = self.waiting[0]
            if self.live and not (self._has_room(sequence) and self._wait_for_pixels(sequence)):
                break
            started = time.perf_counter()
            try:
                self._admit(sequence)
            except Exception as error:  # whatever it is, the other requests go on
                self._fail(sequence, error)
            sequence.state.cost.seconds += time.perf_counter() - started
        self._read_ahead()

    def _admit(self, sequence: Sequence) -> None:
        """Make the first waiting sequence live, unless the arena lacks the memory to grow."""
        if sequence.needs_to_be_alone:
            self._free_unused_memory()
        tiles = []
        if not sequence.is_encoded:
            tiles = sequence.tiles.result() if sequence.tiles else sequence.plan.read_tiles()
        if not self._make_room_for_cache(sequence):
            return
        if not sequence.is_encoded:
            sequence.encode(tiles)
        sequence.admit(self._arena)
        self.live.append(self.waiting.popleft())

    def _has_room(self, sequence: Sequence) -> bool:
        budget = self._budget
        together = [sequence, *self.live]
        if len(together) > budget.batch_size or any(each.needs_to_be_alone for each in together):
            return False
        tokens = sum(each.plan.full_length for each in together)
        if tokens > (budget.max_batch_tokens or DEFAULT_BATCH_TOKENS):
            return False
        cache_tokens = sum(sequence.plan.cache_lengths)
        return cache_tokens == 0 or self._arena.can_make_room(cache_tokens)

    def _make_room_for_cache(self, sequence: Sequence) -> bool:
        cache_tokens = sum(sequence.plan.cache_lengths)
        if cache_tokens == 0:
            return True
        if sequence.needs_to_be_alone:
            self._arena.reserve_exactly(cache_tokens)
            return True
        return self._arena.make_room(cache_tokens, self._cache_tokens_of_a_batch())

    def _cache_tokens_of_a_batch(self) -> int:
        """Return the tokens of cache for a whole batch like the requests that are known."""
        batch_size = self._budget.batch_size
        known = itertools.islice(itertools.chain(self.live, self.waiting), batch_size)
        # A request with no cache counts too: in a shared pass its short view borrows room.
        needs = [sum(each.plan.cache_lengths) or each.plan.text_length for each in known]
        return sum(needs) + (batch_size - len(needs)) * max(needs)

    def _read_ahead(self) -> None:
        """Start reading the pixels of the next batch of requests."""
        # With no request live, `_admit` is about to read the first one's itself.
        first = 0 if self.live else 1
        for sequence in itertools.islice(self.waiting, first, self._budget.batch_size):
            if sequence.tiles is None and not sequence.is_encoded and sequence.plan.visuals:
                sequence.tiles = self._readers.submit(sequence.plan.read_tiles)

    def _wait_for_pixels(self, sequence: Sequence) -> bool:
        """Return whether a request's pixels have been read. The first call may wait a moment."""
        self._read_ahead()
        if sequence.tiles is None:  # it has no pixels, or they are encoded already
            return True
        num_pixels = sum(visual.source_pixels for visual in sequence.plan.visuals)
        if num_pixels <= _MAX_PIXELS_TO_WAIT_FOR and not sequence.has_been_waited_for:
            sequence.has_been_waited_for = True
            wait([sequence.tiles], PATIENCE_SECONDS)
        return sequence.tiles.done()

    def _take_out(self, sequence: Sequence) -> None:
        sequence.release_cache()
        if sequence.tiles:
            sequence.tiles.cancel()
            sequence.tiles = None
        if sequence in self.live:
            self.live.remove(sequence)
        elif sequence in self._failed:
            self._failed.remove(sequence)
        else:
            self.waiting.remove(sequence)
        if not self.live and not self.waiting:
            self._arena.put_away()

    # The passes of a step.

    def _runnable(self) -> list[Sequence]:
        """Return the live sequences. One that needs to be alone is paused until the others end."""
        together = [sequence for sequence in self.live if not sequence.needs_to_be_alone]
        # A draft with no holes has news at once, and so may a sequence whose step was interrupted.
        return [sequence for sequence in together or self.live[:1] if not sequence.has_news]

    def _short_ones(self, sequences: list[Sequence]) -> list[Sequence]:
        longest = max((sequence.plan.full_length for sequence in sequences), default=0)
        return [each for each in sequences if each.plan.full_length * _SHORT_RATIO <= longest]

    def _prepared(self, sequences: list[Sequence]) -> list[Sequence]:
        """Return the sequences whose due forwards could be planned."""
        prepared = []
        for sequence in sequences:
            if sequence.needs_to_be_alone:
                self._free_unused_memory()
            try:
                sequence.prepare()
            except Exception as error:
                self._fail(sequence, error)
            else:
                prepared.append(sequence)
        return prepared

    def _group_into_passes(self, sequences: list[Sequence]) -> list[list[Sequence]]:
        """Return groups of sequences that can each run as one pass.

        A pass reads all its keys from the arena, or all from its own tokens. With the `attend`
        kernel, short forwards also run apart from long ones, so that they fit a CUDA graph.
        """
        has_kernel = self._loaded.transformer.kernels.attend is not None
        short = [each for each in sequences if has_kernel and each.forward.is_short]
        others = [each for each in sequences if not (has_kernel and each.forward.is_short)]
        # A second short pass would read all the weights again. To avoid it, the forwards that have
        # no cache borrow free slots in the arena.
        uncached_tokens = num_uncached_tokens([sequence.forward for sequence in short])
        has_cache = any(sequence.cache for sequence in short)
        if has_cache and uncached_tokens and self._arena.has_free_range(uncached_tokens):
            groups = [short, *_by_cache(others)]
        else:
            groups = [*_by_cache(short), *_by_cache(others)]
        return [group for group in groups if group]

    # Failures.

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        """End a sequence with an error, or let it try once more if it ran out of memory.

        Other requests may hold the memory that it lacked, so it tries again when it is alone.
        """
        error = _for_the_sender(error)
        if not isinstance(error, OutOfMemoryError) or sequence.needs_to_be_alone:
            self._take_out(sequence)
            sequence.error = error
            self._failed.append(sequence)
            return
        if sequence.steps_reported == 0:  # it starts again, so it holds no memory while it waits
            self._take_out(sequence)
            sequence = Sequence(self._loaded, sequence.plan, sequence.request_id)
            self.sequences[sequence.request_id] = sequence
            self.waiting.appendleft(sequence)
        sequence.needs_to_be_alone = True

    def _free_unused_memory(self) -> None:
        self._arena.free_unused_memory()
        if self._graphs:
            self._graphs.free_memory()
        picture_cache(self._loaded).clear()


def _by_cache(sequences: list[Sequence]) -> list[list[Sequence]]:
    cached = [sequence for sequence in sequences if sequence.cache]
    uncached = [sequence for sequence in sequences if not sequence.cache]
    return [cached, uncached]


def _for_the_sender(error: Exception) -> Exception:
    """Return the error to report, which keeps none of the failed forward's tensors in memory."""
    traceback.clear_frames(error.__traceback__)
    if not isinstance(error, (MemoryError, RuntimeError)) or not is_out_of_memory(error):
        return error
    explained = OutOfMemoryError(_OUT_OF_MEMORY)
    explained.__cause__ = error.with_traceback(None)
    return explained
