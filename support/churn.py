"""Random adds, steps, aborts and failures on one engine, for the CPU's and the GPU's tests."""

from collections import Counter, defaultdict

import torch

import lown
from lown.engine.runner import Runner
from lown_kernels import KVViews

FAILURE_RATE = 0.1  # of forwards, and of growths


def fail_forwards(monkeypatch, should_fail, error=torch.OutOfMemoryError):
    """Fail after the transformer has run, or replayed, and so after it has written to the cache."""
    run = Runner.run

    def failing(runner, sequences):
        outputs = run(runner, sequences)
        if should_fail(sequences):
            raise error("injected")
        return outputs

    monkeypatch.setattr(Runner, "run", failing)


def watch_the_arena(monkeypatch, may_grow=lambda: True):
    """Count growths and compactions. A tensor that is left behind is filled with NaN."""
    counts, grow, compact = Counter(), KVViews.grow, KVViews.compact

    def watched_grow(views, capacity):
        if not may_grow():
            raise torch.OutOfMemoryError("injected")
        old = views.storage
        grow(views, capacity)
        old.fill_(torch.nan)
        counts["grow"] += 1

    def watched_compact(views):
        compact(views)
        counts["compact"] += 1

    monkeypatch.setattr(KVViews, "grow", watched_grow)
    monkeypatch.setattr(KVViews, "compact", watched_compact)
    return counts


class Churn:
    """Checks the engine's books before each action, and keeps every request's events."""

    def __init__(self, model, monkeypatch, rng, batch_size, max_cache_bytes=None):
        self.engine = lown.Engine(model, batch_size, max_cache_bytes=max_cache_bytes)
        self.moves = watch_the_arena(monkeypatch, lambda: rng.random() >= self._failure_rate)
        self._rng = rng
        self._max_cache_bytes = max_cache_bytes
        self._failure_rate = 0
        self._requests, self._outcomes, self._steps = {}, {}, defaultdict(list)
        self._doomed, self._aborted = set(), set()
        fail_forwards(monkeypatch, self._should_fail)

    def run(self, requests, add_rate):
        """Add the requests in their order. Returns those that ended well, each with its result.

        Nothing fails until the second has joined the first, which can so make the arena grow.
        """
        for request in requests[:2]:
            self._add(request)
        self._failure_rate = FAILURE_RATE
        for request in requests[2:]:
            self._add(request)
            while self._rng.random() > add_rate:
                self._act()
        while len(self.engine):
            self._step()

        assert self._outcomes.keys() == self._requests.keys() - self._aborted
        assert self.engine.stats.cache_bytes == 0
        answered = []
        for request_id, outcome in self._outcomes.items():
            if request_id in self._doomed:
                assert isinstance(outcome, OSError) and "out of memory" in str(outcome)
            else:
                assert self._steps[request_id] == outcome.trace
                answered.append((self._requests[request_id], outcome))
        return answered

    def _add(self, request):
        self._requests[self.engine.add(request)] = request
        self._step()

    def _act(self):
        unfinished = sorted(self._requests.keys() - self._outcomes.keys() - self._aborted)
        assert len(self.engine) == len(unfinished)
        action = self._rng.random()
        if action < 0.05 and unfinished:
            victim = self._rng.choice(unfinished)
            self._aborted.add(victim)
            assert self.engine.abort(victim)
        elif action < 0.08 and unfinished:
            self._doomed.add(self._rng.choice(unfinished))
        else:
            self._step()

    def _step(self):
        for event in self.engine.step():
            assert event.request_id not in self._outcomes.keys() | self._aborted
            self._steps[event.request_id] += [event.step] if event.step else []
            if event.result or event.error:
                self._outcomes[event.request_id] = event.result or event.error
        cached = [sequence for sequence in self.engine._scheduler.live if sequence.cache]
        # A pruned request holds less than its plan asked for.
        full = sum(
            sequence.plan.text_length + len(sequence.prompt.visual_positions) for sequence in cached
        )
        text = sum(sequence.plan.cache_lengths[1] for sequence in cached)
        assert self.engine._arena.used_tokens == full + text
        assert self.engine.stats.cache_bytes <= (self._max_cache_bytes or 2**62)

    def _should_fail(self, sequences):
        if any(sequence.request_id in self._doomed for sequence in sequences):
            return True
        # A failure by chance passes, unless it strikes a request that is already on its own.
        return not sequences[0].needs_to_be_alone and self._rng.random() < self._failure_rate
