"""`lown.Engine`: requests join, leave and fail without touching one another."""

import doctest
import gc
import itertools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

import lown
from lown.engine import engine as engine_module
from lown.engine import scheduler
from lown.vision import sources
from support import cases
from support.churn import fail_forwards
from support.editing import rewrite
from support.first_demo import FIRST_DEMO
from support.helpers import (
    answer,
    demo_request,
    drain,
    read_jsonl,
    steps_of,
    write_jsonl,
    write_requests,
)
from support.requests import same


def test_docstring_example():
    failed, attempted = doctest.testmod(engine_module)
    assert attempted > 0 and failed == 0


@pytest.mark.parametrize("cache", [None, "prefix"])
def test_a_request_added_in_mid_run_joins_and_gives_its_solo_tokens(demo, live_states, cache):
    requests = [demo_request(index, cache=cache) for index in range(2)]
    engine = lown.Engine(demo)
    first = engine.add(requests[0])
    for _ in range(3):
        engine.step()
    second = engine.add(requests[1])
    assert len(engine) == 2
    outcomes = drain(engine)
    assert [len(views) for views in live_states[:4]] == [1, 1, 1, 2]
    same([outcomes[first], outcomes[second]], [answer(demo, request) for request in requests])
    assert engine.step() == []


def test_an_abort_frees_the_cache_at_once(demo):
    engine = lown.Engine(demo, batch_size=2)
    live, kept, waiting = (engine.add(demo_request(i, cache="prefix")) for i in range(3))
    engine.step()
    both = engine._arena.used_tokens
    assert engine.abort(live) and engine.abort(waiting) and not engine.abort(live)
    assert (len(engine), 2 * engine._arena.used_tokens) == (1, both) and both > 0
    assert list(drain(engine)) == [kept]
    with pytest.raises(ValueError, match="no request the id 3"):
        engine.abort(3)


def test_a_bad_request_raises_as_it_is_added(demo):
    engine = lown.Engine(demo, max_batch_tokens=100)
    for bad, message in [("What?", "must be a lown.Request"), (demo_request(), "max_batch_tokens")]:
        with pytest.raises(ValueError, match=message):
            engine.add(bad)
    assert len(engine) == 0


def test_a_batch_too_large_for_memory_runs_in_parts(demo, monkeypatch, live_states):
    requests = [demo_request(index, cache="dual", steps=8) for index in range(6)]
    expected = [answer(demo, request) for request in requests]
    live_states.clear()
    fail_forwards(monkeypatch, lambda sequences: len(sequences) > 2)
    same(demo.generate_batch(requests), expected)
    assert sum(len(views) > 2 for views in live_states) <= 2 + len(requests)  # not at every step


def test_a_request_fails_for_memory_only_when_it_is_alone(demo, monkeypatch):
    engine = lown.Engine(demo)
    ids = [engine.add(demo_request(index)) for index in range(3)]
    engine.step()
    greedy = engine._scheduler.sequences[ids[1]].plan

    def crowded(sequences):
        return (
            any(sequence.plan is greedy for sequence in sequences)
            and len(engine._scheduler.live) > 1
        )

    fail_forwards(monkeypatch, crowded)
    outcomes = drain(engine)
    monkeypatch.undo()
    same([outcomes[i] for i in ids], [answer(demo, demo_request(i)) for i in range(3)])


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError])
def test_a_file_whose_fourth_row_fails_answers_the_rest(cli, tmp_path, monkeypatch, error):
    path, output = write_requests(tmp_path, 24, steps=2), tmp_path / "answers.jsonl"
    rows = read_jsonl(path)
    rows[3]["gen_length"] = 7
    write_jsonl(path, rows)
    fail_forwards(
        monkeypatch, lambda sequences: any(len(j.state.response) == 7 for j in sequences), error
    )
    flags = ("--model", FIRST_DEMO, "--device", "cpu", "--input", path, "--output", output)
    status, _, err = cli("generate", *flags)
    records = sorted(read_jsonl(output), key=lambda record: record["id"])
    assert ["text" in record for record in records] == [index != 3 for index in range(24)]
    assert status == 1 and "requests.jsonl, line 4: " in err


def test_memory_that_runs_out_in_the_encoder(demo, monkeypatch):
    requests = [demo_request(index, cache="prefix", steps=8) for index in range(4)]
    expected = [answer(demo, request) for request in requests]
    calls, tower = itertools.count(), demo.parts.vision.tower

    def failing_tower(pixels):
        return torch.empty(2**60) if next(calls) == 1 else tower(pixels)

    monkeypatch.setattr(demo.parts.vision, "tower", failing_tower)
    same(demo.generate_batch(requests), expected)


def test_an_error_keeps_no_tensor_of_the_failed_forward(demo):
    seen = []

    def fail(_, arguments):
        seen.append(weakref.ref(arguments[0]))
        raise torch.OutOfMemoryError

    with demo.parts.transformer.register_forward_pre_hook(fail):
        ((_, error),) = demo.generate_stream([demo_request()])
    gc.collect()
    assert isinstance(error, OSError) and [ref() for ref in seen] == [None, None]


def test_a_token_with_no_embedding_fails_its_own_request(demo, demo_copy):
    head = load_file(demo_copy / "model.safetensors")["lm_head.weight"]
    texts = [answer(demo, demo_request(index)).text for index in range(8)]
    # A new row of the head outbids one colour. VidLaDA does not cut its head to the tokenizer.
    louder = 1.5 * head[demo.tokenizer.token_id("purple")][None]
    rewrite(demo_copy, tensors={"lm_head.weight": torch.cat([head, louder])})
    model = lown.load(demo_copy, "cpu", family="vidlada")
    outcomes = dict(model.generate_stream([demo_request(index) for index in range(8)]))
    failed = [isinstance(outcomes[index], ValueError) for index in range(8)]
    assert not all(failed) and "has no embedding" in str(outcomes[failed.index(True)])
    assert all(failed[index] for index, text in enumerate(texts) if "purple" in text)


def test_a_slow_picture_does_not_stall_the_live_requests(demo, monkeypatch):
    monkeypatch.setattr(scheduler, "PATIENCE_SECONDS", 0.001)
    engine, may_finish, read_image = lown.Engine(demo), threading.Event(), sources.read_image
    first = engine.add(demo_request(0))
    engine.step()
    monkeypatch.setattr(sources, "read_image", lambda s: may_finish.wait(20) and read_image(s))
    slow = engine.add(demo_request(1))
    ended = []
    while not ended:
        ended = [event.request_id for event in engine.step() if event.result or event.error]
    may_finish.set()
    assert ended == [first] and drain(engine)[slow].text == answer(demo, demo_request(1)).text


def test_other_threads_add_and_abort_while_one_steps(demo):
    engine, outcomes = lown.Engine(demo, 3), {}

    def add(index):
        engine.abort(engine.add(demo_request(gen_length=4096)))
        return engine.add(demo_request(index, cache="prefix", steps=8))

    with ThreadPoolExecutor(3) as pool:
        added = [pool.submit(add, index) for index in range(6)]
        while len(engine) or not all(future.done() for future in added):
            outcomes |= {e.request_id: e.result for e in engine.step() if e.result}
    assert len(outcomes) == 6
    expected = [answer(demo, demo_request(index, cache="prefix", steps=8)) for index in range(6)]
    same([outcomes[future.result()] for future in added], expected)


def test_an_endless_iterator_is_read_only_a_little_ahead(demo):
    taken = []

    def endless():
        for index in itertools.count():
            taken.append(index)
            assert index < 50
            yield demo_request(steps=0 if index == 1 else 2)

    outcomes = dict(itertools.islice(demo.generate_stream(endless(), 2), 6))
    assert len(taken) <= 6 + 2 * 2
    assert [isinstance(outcomes[index], ValueError) for index in range(3)] == [False, True, False]


def test_on_step_gets_snapshots(demo):
    kept = []

    def meddle(response, trace):
        kept.append((len(trace), trace[0].positions[:], response.count(demo.mask_id)))
        trace.pop().positions.clear()
        response.clear()

    request = demo_request(steps=6, policy="baseline", stop=[])
    result = demo.generate(**vars(request), on_step=meddle)
    assert steps_of(result) == steps_of(answer(demo, request))
    assert kept == [(n, result.trace[0].positions, 48 - 8 * n) for n in range(1, 7)]


def test_finish_reason(demo, tiny):
    assert answer(demo, demo_request()).finish_reason == "stop"
    assert answer(demo, demo_request(stop=[])).to_dict()["finish_reason"] == "length"
    lavida, case = tiny("lavida"), cases.named("lavida", "plain")
    lengths = {"gen_length": 2, "block_length": 2, "steps": 2}
    for draft, reason in [([1000], "length"), ([126081], "stop"), ([1000, 1001], "stop")]:
        request = cases.request("lavida", case, draft=draft, **lengths)
        assert answer(lavida, request).finish_reason == reason


def test_the_callers_autocast_changes_nothing(demo):
    with torch.autocast("cpu"):
        result = answer(demo, demo_request(cache="prefix"))
    same([result], [answer(demo, demo_request(cache="prefix"))])


def test_an_interrupted_step_loses_no_request(demo, monkeypatch):
    engine, report = lown.Engine(demo), engine_module.result_with_text
    requests = [demo_request(index, steps=1, policy="baseline") for index in range(3)]
    expected, calls = [answer(demo, request) for request in requests], itertools.count()

    def interrupted(*arguments):
        if next(calls) == 1:
            raise KeyboardInterrupt
        return report(*arguments)

    monkeypatch.setattr(engine_module, "result_with_text", interrupted)
    ids = [engine.add(request) for request in requests]
    with pytest.raises(KeyboardInterrupt):
        engine.step()
    outcomes = drain(engine)
    same([outcomes[request_id] for request_id in ids], expected)


def test_a_plan_whose_pixels_were_read_beforehand_is_not_read_again(demo, monkeypatch):
    expected = answer(demo, demo_request())
    engine = lown.Engine(demo)
    plan = engine.plan(demo_request())
    tiles = plan.read_tiles()
    assert len(engine) == 0
    monkeypatch.setattr(type(plan), "read_tiles", None)
    request_ids = [engine.add_plan(plan, tiles) for _ in range(2)]
    outcomes = drain(engine)
    assert [outcomes[request_id].tokens for request_id in request_ids] == [expected.tokens] * 2


def test_stats_count_requests_cache_and_work(demo):
    engine = lown.Engine(demo, batch_size=2)
    for _ in range(3):
        engine.add(demo_request(cache="prefix"))
    engine.step()
    assert (engine.stats.live, engine.stats.waiting) == (2, 1)
    assert engine.stats.cache_bytes > 0

    costs = [result.cost for result in drain(engine).values()]
    stats = engine.stats
    assert (stats.live, stats.waiting, stats.cache_bytes) == (0, 0, 0)
    assert stats.full_forwards == sum(cost.full_forwards for cost in costs)
    assert stats.text_forwards == sum(cost.text_forwards for cost in costs)
    # The first two are alike and share every pass. The third runs after them.
    assert stats.passes == 2 * (costs[0].full_forwards + costs[0].text_forwards)
