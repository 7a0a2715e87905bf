"""A response that fills with no end gets more masks, up to `max_tokens`."""

import itertools
import random
from dataclasses import replace

import pytest

import lown
from lown.engine import sequence
from lown.engine.arena import bytes_per_token
from lown.engine.planning import make_plan
from lown.engine.settled_text import SettledText
from lown.evaluation import certificate_reliability, image_dependence
from support import cases
from support.checkpoints import read
from support.helpers import answer, demo_request, drain, steps_of
from support.requests import POLICIES, same


def growing_requests():
    rng = random.Random(0)
    mixes = itertools.product(POLICIES, [None, "prefix", "dual"], [None, 1, 3])
    for index, (policy, cache, num_blocks) in enumerate(mixes):
        block_length = rng.randint(1, 4)
        gen_length = block_length * (num_blocks or 2)
        yield demo_request(
            index,
            policy=policy,
            cache=cache,
            gen_length=gen_length,
            block_length=num_blocks and block_length,
            steps=rng.choice([None, num_blocks or 1]),
            max_tokens=gen_length + rng.randint(1, 14),
            temperature=rng.choice([0.0, 0.8]),
            seed=index,
            parallel=rng.choice([None, None, "factor:1"]),
            prune=rng.choice([None, None, "redvtp:0.8", "zoo:0.8"]),
            prefix_lm=rng.random() < 0.25,
            stop=rng.choice([None, None, "is near"]),
        )


@pytest.fixture(scope="module")
def grown(demo):
    return [(request, answer(demo, request)) for request in growing_requests()]


def test_answers_outgrow_their_first_length_and_keep_to_their_ceiling(demo, grown):
    for request, result in grown:
        assert demo.mask_id not in result.tokens and len(result.tokens) <= request.max_tokens
        assert (result.finish_reason == "length") == (len(result.tokens) == request.max_tokens)
        positions = [position for step in result.trace for position in step.positions]
        assert len(positions) == len(set(positions))
    assert sum(len(result.tokens) > request.gen_length for request, result in grown) > 40
    assert {result.finish_reason for _, result in grown} == {"stop", "length"}


@pytest.mark.parametrize("budget", [{}, {"max_batch_tokens": 880}, {"max_cache_bytes": 2_100_000}])
def test_a_batch_gives_the_same_answers_and_its_streams_join_to_them(demo, grown, budget):
    requests, expected = zip(*grown, strict=True)
    engine = lown.Engine(demo, batch_size=6, **budget)
    plans = [engine.plan(request) for request in requests]
    streams = {engine.add_plan(plan): SettledText(demo.parts, plan.settings) for plan in plans}
    texts = [""] * len(plans)
    results = {}
    while len(engine):
        for event in engine.step():
            assert event.error is None
            texts[event.request_id] += streams[event.request_id].take(event)
            results[event.request_id] = event.result
        live_tokens = sum(each.plan.full_length for each in engine._scheduler.live)
        assert live_tokens <= budget.get("max_batch_tokens", live_tokens)
        assert engine.stats.cache_bytes <= budget.get("max_cache_bytes", 2**32)
    same([results[index] for index in range(len(plans))], expected)
    assert texts == [result.text for result in expected]


def test_a_higher_ceiling_only_continues_an_answer(demo, grown):
    for request, result in grown[::2]:
        higher = answer(demo, replace(request, max_tokens=request.max_tokens + 9))
        assert steps_of(higher)[: len(result.trace)] == steps_of(result)
        if result.finish_reason == "stop":
            same([higher], [result])


def test_a_ceiling_costs_nothing_until_it_is_needed(demo):
    requests = [demo_request(cache="prefix", max_tokens=ceiling) for ceiling in (None, 1024)]
    same([answer(demo, requests[1])], [answer(demo, requests[0])])
    assert len({make_plan(demo.parts, request).cache_lengths for request in requests}) == 1


def test_growing_neither_reads_nor_encodes_the_picture_again(demo, monkeypatch):
    calls, encode_prompt = [], sequence.encode_prompt
    monkeypatch.setattr(
        sequence, "encode_prompt", lambda *a: calls.append("encode") or encode_prompt(*a)
    )
    engine = lown.Engine(demo)
    plan = engine.plan(demo_request(gen_length=4, max_tokens=12, cache="prefix"))
    tiles = plan.visuals[0].read_tiles()
    visual = replace(plan.visuals[0], read_tiles=lambda: calls.append("read") or tiles)
    engine.add(demo_request(gen_length=40, stop=[], policy="baseline"))
    request_id = engine.add_plan(replace(plan, visuals=(visual,)))
    assert len(drain(engine)[request_id].tokens) == 12
    assert sorted(calls) == ["encode", "encode", "read"]


@pytest.mark.parametrize(
    ("options", "lengths"),
    [
        ({}, (48, 192)),
        ({"steps": 12}, (48, 192)),
        ({"max_tokens": 1000}, (48, 1000)),
        ({"max_tokens": 20}, (20, 20)),
        ({"max_tokens": 20, "block_length": 8, "steps": 4}, (24, 20)),
        ({"max_tokens": 100, "block_length": 32}, (64, 100)),
        ({"gen_length": 16}, (16, 16)),
        ({"gen_length": 16, "max_tokens": 50}, (16, 50)),
        ({"stop": []}, (48, 48)),
        ({"stop": [], "max_tokens": 100}, (100, 100)),
        ({"draft": [9]}, (48, 48)),
        ({"suffix": "red"}, (48, 48)),
        ({"schedule": [40, 8]}, (48, 48)),
        ({"schedule": [40, 8], "max_tokens": 5}, (48, 5)),
    ],
    ids=str,
)
def test_the_first_length_and_the_ceiling(demo, options, lengths):
    settings = make_plan(demo.parts, demo_request(**options)).settings
    assert (settings.gen_length, settings.max_tokens) == lengths


def test_a_ceiling_that_a_fixed_response_cannot_reach_is_pointed_out(demo):
    with pytest.warns(UserWarning, match="above 48, since a response with a suffix"):
        make_plan(demo.parts, demo_request(suffix="red", max_tokens=100))


def test_the_papers_cost_of_the_baseline_is_one_at_any_length(demo):
    result = answer(demo, demo_request(gen_length=4, max_tokens=12, policy="baseline"))
    assert (len(result.tokens), result.cost.relative_flops) == (12, 1)


@pytest.mark.parametrize("name", ["max_batch_tokens", "max_cache_bytes"])
def test_a_response_grows_only_as_far_as_the_budget_holds_it(demo, name):
    request = demo_request(gen_length=4, max_tokens=100, cache="prefix")
    plan = make_plan(demo.parts, request).grown_to(11)
    sizes = {
        "max_batch_tokens": plan.full_length,
        "max_cache_bytes": sum(plan.cache_lengths) * bytes_per_token(demo.parts),
    }
    (result,) = demo.generate_batch([request], **{name: sizes[name]})
    assert (len(result.tokens), result.finish_reason) == (8, "length")


def test_a_request_may_be_aborted_while_it_waits_to_grow(demo):
    requests = [demo_request(gen_length=n, max_tokens=40, steps=n // 2) for n in (2, 20)]
    tokens = sum(make_plan(demo.parts, request).full_length for request in requests)
    engine = lown.Engine(demo, max_batch_tokens=tokens)
    plans = [engine.plan(request) for request in requests]
    waiting, other = (engine.add_plan(plan, plan.read_tiles()) for plan in plans)
    while not engine.stats.waiting or not engine.stats.passes:
        engine.step()
    assert engine.abort(waiting) and list(drain(engine)) == [other]


@pytest.mark.parametrize("family", ["lavida", "dream-vl", "mmada"])
def test_a_family_that_pads_its_answers_grows_until_it_writes_an_end_token(tiny, family):
    model = tiny(family)
    case = read(family, "cases")[0]
    images = cases.request(family, case).images
    request = lown.Request(case["input_ids"], images, gen_length=4, max_tokens=16, cache="dual")
    endless = answer(model, request)
    assert (len(endless.tokens), endless.finish_reason) == (16, "length")

    end = next(token for token in endless.tokens[4:] if token not in endless.tokens[:4])
    family_with_end = replace(model.parts.family, text_ends_at=("end",))
    token_ids = model.parts.token_ids | {"end": end}
    ending = lown.Model("", replace(model.parts, family=family_with_end, token_ids=token_ids))
    place = endless.tokens.index(end)
    result = answer(ending, request)
    assert (result.tokens, result.finish_reason) == (endless.tokens[: place // 4 * 4 + 4], "stop")
    assert answer(ending, replace(request, max_tokens=place)).finish_reason == "length"


def test_a_draft_that_fills_its_response_has_stopped(demo):
    draft = [9, demo.mask_id, 33]
    reasons = [answer(demo, demo_request(draft=draft, gen_length=n)).finish_reason for n in (3, 4)]
    assert reasons == ["stop", "length"]


@pytest.mark.parametrize("prefix_lm", [False, True])
def test_the_measurements_follow_a_growing_response(demo, prefix_lm):
    request = demo_request(gen_length=4, max_tokens=10, prefix_lm=prefix_lm)
    same(certificate_reliability(demo, [request]).results, [answer(demo, request)])
    assert len(image_dependence(demo, [request]).disagreement[0]) == 12
