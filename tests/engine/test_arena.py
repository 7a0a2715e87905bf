"""The arena grows within its budget, under live requests."""

import random

import pytest
import torch

import lown
from lown.engine.arena import bytes_per_token
from lown.engine.planning import make_plan
from lown_kernels import KVViews
from support.churn import Churn, fail_forwards, watch_the_arena
from support.helpers import answer, demo_request, drain
from support.requests import same

SLOW = {"policy": "baseline", "stop": []}  # one token a step, to the end
LARGE = demo_request(cache="prefix", gen_length=4, **SLOW)


def small(gen_length=12, cache="prefix"):
    return lown.Request("What?", gen_length=gen_length, cache=cache, **SLOW)


def cache_bytes(model, *requests):
    tokens = sum(sum(make_plan(model.parts, request).cache_lengths) for request in requests)
    return tokens * bytes_per_token(model.parts)


def first_steps(engine, model, first, later):
    """Add `later` while `first` are live. Returns the step in which each of them first wrote."""
    ids = [engine.add(request) for request in first]
    results, started = {}, {}
    for count in range(1000):
        if count == 2:
            ids += [engine.add(request) for request in later]
        for event in engine.step():
            started.setdefault(event.request_id, count - 2)
            results[event.request_id] = event.result
        if count >= 2 and not len(engine):
            break
    same([results[i] for i in ids], [answer(model, request) for request in [*first, *later]])
    return [started[i] for i in ids[len(first) :]]


def test_a_large_request_and_those_behind_it_join_a_small_one_at_once(demo):
    later = [LARGE, *[small(2, cache=None)] * 3]
    assert first_steps(lown.Engine(demo), demo, [small()], later) == [0, 0, 0, 0]


@pytest.mark.parametrize(("spare_bytes", "waits"), [(0, [0, 4]), (-1, [10, 14])])
def test_it_grows_as_far_as_the_budget_and_no_later_request_overtakes(demo, spare_bytes, waits):
    budget = cache_bytes(demo, small(), LARGE) + spare_bytes
    engine = lown.Engine(demo, max_cache_bytes=budget)
    assert first_steps(engine, demo, [small()], [LARGE, small()]) == waits


def test_free_ranges_are_joined_when_only_together_they_have_room(demo, monkeypatch):
    moves = watch_the_arena(monkeypatch)
    first = [small(2), small(), small(2)]
    engine = lown.Engine(demo, max_cache_bytes=cache_bytes(demo, *first))
    assert first_steps(engine, demo, first, [small(6)]) == [0]
    assert moves == {"compact": 1}


def test_a_growth_that_lacks_memory_takes_less(demo, monkeypatch):
    limit, grow = cache_bytes(demo, small(), LARGE) // bytes_per_token(demo.parts), KVViews.grow
    monkeypatch.setattr(
        KVViews, "grow", lambda views, tokens: grow(views, tokens if tokens <= limit else 2**45)
    )
    assert first_steps(lown.Engine(demo), demo, [small()], [LARGE]) == [0]


def test_with_no_memory_to_grow_a_request_waits_and_then_shares_a_new_arena(demo, monkeypatch):
    attempts = []
    watch_the_arena(monkeypatch, may_grow=lambda: attempts.append(1))
    assert first_steps(lown.Engine(demo), demo, [small()], [LARGE, LARGE]) == [10, 10]
    assert len(attempts) < 10  # not again at each step


def test_requests_share_the_arena_again_after_one_has_run_alone(demo, monkeypatch, live_states):
    fail_forwards(monkeypatch, lambda _: len(live_states) == 1)
    engine = lown.Engine(demo)
    engine.add(small(2))
    engine.step()
    for _ in range(3):
        engine.add(small(2))
    assert all(isinstance(outcome, lown.Result) for outcome in drain(engine).values())
    assert [len(views) for views in live_states] == [1, 1, 1, 3, 3]


def test_a_first_arena_that_lacks_memory_takes_less(demo, monkeypatch):
    expected, empty = answer(demo, LARGE), torch.empty
    limit = 2 * cache_bytes(demo, LARGE) // bytes_per_token(demo.parts)

    def scarce(*sizes, **options):
        is_too_large = isinstance(sizes[0], tuple) and len(sizes[0]) == 5 and sizes[0][2] > limit
        return empty(2**60) if is_too_large else empty(*sizes, **options)

    monkeypatch.setattr(torch, "empty", scarce)
    engine = lown.Engine(demo)
    engine.add(LARGE)
    engine.step()
    assert engine.stats.cache_bytes == 2 * cache_bytes(demo, LARGE)
    same(list(drain(engine).values()), [expected])


@pytest.mark.parametrize(
    ("seed", "batch_size", "max_cache_bytes"),
    [(0, 1, None), *((seed, 3 + seed % 4, [None, 2 * 10**6][seed % 2]) for seed in range(1, 7))],
)
def test_random_adds_aborts_failures_and_growth(
    demo, solos, monkeypatch, seed, batch_size, max_cache_bytes
):
    rng = random.Random(seed)
    opening = [(request, answer(demo, request)) for request in (small(), LARGE)]
    chosen = [*opening, *rng.sample(solos, 10)]
    expected = {id(request): result for request, result in chosen}
    churn = Churn(demo, monkeypatch, rng, batch_size, max_cache_bytes)
    answered = churn.run([request for request, _ in chosen], add_rate=0.25)
    same([result for _, result in answered], [expected[id(request)] for request, _ in answered])
    assert len(answered) > 5 and (churn.moves["grow"] > 0) == (batch_size > 1)
