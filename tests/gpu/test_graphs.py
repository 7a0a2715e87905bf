"""What CUDA graphs can get wrong: stale buffers, reused memory, threads, and their own failure."""

import gc
import itertools
import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from unittest import mock

import numpy as np
import pytest
import torch

import lown
from benchmarks.scripted import repeated_iteration
from lown.engine import arena, buckets, graphs
from lown.engine.picture_cache import picture_cache
from lown.engine.runner import Runner
from support.churn import Churn, watch_the_arena
from support.first_demo import FIRST_DEMO
from support.gpu import (
    ON_THE_FAST_PATHS,
    assert_as_on_the_cpu,
    cached,
    events_of_a_step,
    needs_dry_run,
    short,
)
from support.helpers import answer, demo_request, drain, one_layer, scene

pytestmark = ON_THE_FAST_PATHS
EXHAUSTIVE = pytest.mark.exhaustive


@pytest.fixture
def model(model, monkeypatch):
    """A graph's faults show in one layer and few spans. test_decoding.py replays the real sizes."""
    monkeypatch.setattr(buckets, "_MIN_SPANS", 4)
    return one_layer(model)


@pytest.fixture(scope="module")
def demo():
    return one_layer(lown.load(FIRST_DEMO, "cpu"))


@pytest.mark.parametrize("make", [short, cached])
def test_a_later_call_reuses_the_graph_for_a_shorter_request(model, demo, make):
    requests = [make(0), make(2, 3), make(1)]
    results = [answer(model, request) for request in requests]
    assert_as_on_the_cpu(results, demo, requests)
    assert model.graphs.captures == 1


def test_every_sampler_replays(model, demo):
    samplers = [
        {"confidence": "margin", "top_k": 3},
        {"confidence": "entropy", "temperature": 1.5, "top_p": 0.8, "seed": 1},
        {"temperature": 1.5, "top_p": 0.9, "seed": 2},
    ]
    requests = [short(index, 5, **sampler) for index, sampler in enumerate(samplers)]
    assert_as_on_the_cpu(model.generate_batch(requests), demo, requests)
    assert model.graphs.captures == 1


def test_any_top_k_shares_a_graph(model, demo):
    requests = [short(0, top_k=top_k) for top_k in (2, 9)]
    assert_as_on_the_cpu([answer(model, request) for request in requests], demo, requests)
    assert model.graphs.captures == 1


def test_other_formats_replay_one_graph(model, demo):
    def batch(*texts):
        formats = [{"one_of": [text, f"{text} circle"], "stop": None} for text in texts]
        return [short(0, 4, **formats[0]), short(1, 4), short(2, 4, **formats[1])]

    for requests in (batch("a red red", "a blue blue"), batch("a a green", "red a a")):
        assert_as_on_the_cpu(model.generate_batch(requests), demo, requests)
    assert model.graphs.captures == 1


def test_responses_grow_under_graphs(model, demo):
    growing = {"stop": [[1, 1]], "max_tokens": 9}
    requests = [short(0, 3, **growing), short(1, 4, policy="baseline", cache="prefix", **growing)]
    results = model.generate_batch(requests)
    assert_as_on_the_cpu(results, demo, requests)
    assert [len(result.tokens) for result in results] == [9, 9] and model.graphs.captures


def test_a_prepared_forward_gives_the_cpus_logits(model, demo):
    masks = torch.full((7,), demo.mask_id)
    for with_image in (True, False):
        logits = model.prepare("What?", scene(0))(masks.cuda(), with_image)
        expected = demo.prepare("What?", scene(0))(masks, with_image)
        torch.testing.assert_close(logits.cpu(), expected, rtol=1e-3, atol=1e-3)


@needs_dry_run
def test_accept_and_parallel_take_no_further_launch():
    import dry_cuda

    eager = one_layer(lown.load(FIRST_DEMO, "cuda", "float32", cuda_graphs=False))
    launches = []
    for accept, parallel in (("all", None), ("factor:1", "factor:1")):
        engine = lown.Engine(eager)
        engine.add(demo_request(accept=accept, parallel=parallel))
        engine.step()
        with dry_cuda.log() as events:
            engine.step()
        launches.append(len(events.launches))
    assert launches[0] == launches[1]


def test_a_range_of_the_arena_is_reused_after_a_release(model, demo):
    requests = [cached(index, length) for index, length in enumerate([6, 2, 2, 3])]
    assert_as_on_the_cpu(model.generate_batch(requests, 2), demo, requests)
    assert model.graphs.captures == 1


def test_an_abort_between_replays(model, demo):
    requests = [cached(0, 7), cached(1, 7), cached(2, 2)]
    engine = lown.Engine(model, 2)
    aborted, *others = map(engine.add, requests)
    while not model.graphs.captures:
        engine.step()
    engine.step()
    assert engine.abort(aborted)
    outcomes = drain(engine)
    assert_as_on_the_cpu([outcomes[i] for i in others], demo, requests[1:])


def text_only(prompt_length, gen_length, cache="prefix"):
    """Even its first forward is short, and so may be replayed."""
    prompt = [10 + index % 20 for index in range(prompt_length)]
    return lown.Request(prompt, gen_length=gen_length, cache=cache, policy="baseline", stop=[])


def test_a_graph_is_captured_again_once_the_arena_has_grown(model, demo, monkeypatch):
    moves = watch_the_arena(monkeypatch)
    requests = [text_only(3, 9), text_only(40, 1)]
    engine = lown.Engine(model, 2)
    engine.add(requests[0])
    while not model.graphs.captures:
        engine.step()
    engine.add(requests[1])
    engine.step()
    torch.cuda.empty_cache()
    outcomes = drain(engine)
    assert_as_on_the_cpu([outcomes[0]], demo, requests[:1])
    assert (moves["grow"], model.graphs.captures) == (1, 2)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=EXHAUSTIVE) for seed in (1, 2, 3))])
def test_random_adds_aborts_failures_and_growth(model, demo, monkeypatch, seed):
    rng = random.Random(seed)
    # They get larger, so that the arena grows more than once.
    lengths = (2, 60, 2, 4, 3, 200, 4)
    caches = itertools.cycle(["prefix", "dual", None, "prefix"])
    requests = [text_only(length, rng.randint(5, 7), next(caches)) for length in lengths]
    replay = mock.patch.object(
        graphs._Graph, "replay", autospec=True, side_effect=graphs._Graph.replay
    )
    with monkeypatch.context() as patches, replay as replays:
        churn = Churn(model, patches, rng, 3)
        answered, results = zip(*churn.run(requests, add_rate=0.3), strict=True)
    assert_as_on_the_cpu(results, demo, answered)
    assert churn.moves["grow"] > 0 and replays.call_count > model.graphs.captures > 1


@pytest.mark.parametrize("make", [short, cached])
def test_two_engines_take_turns_on_one_model(model, demo, make):
    requests, results = [make(0), make(1)], {}
    engines = [lown.Engine(model, 1), lown.Engine(model, 1)]
    for engine, request in zip(engines, requests, strict=True):
        engine.add(request)
    while any(map(len, engines)):
        for index, engine in enumerate(engines):
            for event in engine.step():
                results[index] = event.result
    assert_as_on_the_cpu([results[0], results[1]], demo, requests)
    assert model.graphs.captures == (1 if make is short else 2)  # one for each arena


def test_threads_share_a_model(model, demo):
    requests = [short(0), cached(1), short(2, temperature=0.7, seed=1), cached(0), short(1)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda request: answer(model, request), requests))
    assert_as_on_the_cpu(results, demo, requests)
    assert model.graphs.captures > 0


def test_another_thread_reads_the_device_during_a_capture(model, demo):
    reads = []

    def read_on_another_thread(*_):
        if torch.cuda.is_current_stream_capturing():
            thread = threading.Thread(target=lambda: reads.append(one.item()))
            thread.start()
            thread.join()

    one = torch.ones(1, device="cuda")
    with model.parts.transformer.register_forward_pre_hook(read_on_another_thread):
        assert_as_on_the_cpu([answer(model, short(0))], demo, [short(0)])
    assert reads == [1] and model.graphs.captures == 1


def test_cached_and_uncached_requests_share_a_pass(model, demo, monkeypatch):
    passes, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda r, batch: passes.append(batch) or run(r, batch))
    requests = [short(0), cached(1), text_only(2, 5, cache=None)]
    results = model.generate_batch(requests)
    assert [len(plans) for plans in passes[-4:]] == [3] * 4
    assert_as_on_the_cpu(results, demo, requests)


def test_the_graphs_and_the_idle_arena_are_bounded(model, demo, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 1)
    monkeypatch.setattr(arena, "MAX_IDLE_BYTES", 1000)
    requests = [short(0), cached(1), short(1)]
    assert_as_on_the_cpu([answer(model, request) for request in requests], demo, requests)
    assert (model.graphs.captures, len(model.graphs._graphs)) == (3, 1)
    assert model.graphs not in arena._idle_views


def square(step_graphs, size, times=1, pool_bytes=0):
    """Run a shape of its own, with a product that takes cuBLAS's workspace."""
    arrays = {"matrix": np.full((size, size), 2, np.float32)}
    for _ in range(times):
        result = step_graphs.run(arrays, lambda up: up["matrix"] @ up["matrix"], (), pool_bytes)
        assert (result == 4 * size).all()


@needs_dry_run
def test_the_dry_run_notices_a_graph_that_outlives_its_workspace(monkeypatch):
    torch._C._cuda_clearCublasWorkspaces()
    monkeypatch.setattr(torch.cuda, "use_mem_pool", lambda _: nullcontext())
    step_graphs = graphs.StepGraphs(torch.device("cuda", 0))
    square(step_graphs, 2, 3)
    square(step_graphs, 3, 3)
    torch._C._cuda_clearCublasWorkspaces()  # which a later torch does at the next line
    step_graphs._begun[0].reset()
    with pytest.raises(RuntimeError, match="cuBLAS workspace was freed"):
        square(step_graphs, 3)


def test_a_graph_keeps_its_workspace_when_torch_clears_them_all():
    staying, passing = (graphs.StepGraphs(torch.device("cuda", 0)) for _ in range(2))
    square(staying, 2, 3)
    square(passing, 2, 3)
    torch._C._cuda_clearCublasWorkspaces()  # as torch.compile(mode="reduce-overhead") does
    passing.free_memory()  # after which the dry run looks at the workspaces
    torch.cuda.empty_cache()
    square(staying, 2)
    assert staying.captures == 1


def test_a_capture_that_another_thread_breaks_leaves_the_process_as_it_was():
    def synchronise():
        with suppress(RuntimeError):
            torch.cuda.synchronize()

    def compute(uploaded):
        if torch.cuda.is_current_stream_capturing():
            thread = threading.Thread(target=synchronise)
            thread.start()
            thread.join()
        return uploaded["ones"] + 1

    step_graphs = graphs.StepGraphs(torch.device("cuda", 0))
    with pytest.warns(UserWarning, match="a capture failed"):
        for _ in range(3):
            result = step_graphs.run({"ones": np.ones(2, np.float32)}, compute, (), 2**28)
            assert result.tolist() == [2, 2]
    assert torch.randn(4, device="cuda").isfinite().all()
    torch.empty(2**28, dtype=torch.uint8, device="cuda")  # which torch then holds idle
    before = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert before - torch.cuda.memory_reserved() >= 2**28


def test_no_graph_outlives_its_workspace(monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 3)
    step_graphs = graphs.StepGraphs(torch.device("cuda", 0))
    for size in range(2, 9):
        square(step_graphs, size, 3)
        torch.cuda.empty_cache()
        for kept in list(step_graphs._graphs):
            square(step_graphs, kept[1][1][0])
        assert 1 <= len(step_graphs._graphs) <= 3
    assert step_graphs.problem is None


def test_other_models_come_and_go_without_freeing_a_workspace():
    staying = graphs.StepGraphs(torch.device("cuda", 0))
    square(staying, 2, 3)
    for _ in range(33):  # one more than torch has streams
        passing = graphs.StepGraphs(torch.device("cuda", 0))
        square(passing, 2, 3)
        assert passing.captures == 1 and passing._capture_stream != staying._capture_stream
    del passing
    square(staying, 2)


def test_a_capture_takes_the_memory_that_torch_holds_idle():
    step_graphs = graphs.StepGraphs(torch.device("cuda", 0))
    square(step_graphs, 2, 2)
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**30) / total)
    try:
        torch.empty(3 * 2**28, dtype=torch.uint8, device="cuda")  # which torch then holds idle
        square(step_graphs, 2, pool_bytes=2**29)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert step_graphs.captures == 1


def test_a_capture_that_lacks_memory_costs_only_its_shape_for_a_while(monkeypatch):
    monkeypatch.setattr(graphs, "_USES_BEFORE_RETRY", 5)
    step_graphs = graphs.StepGraphs(torch.device("cuda", 0))
    square(step_graphs, 2, 3)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        square(step_graphs, 3, 3, pool_bytes=2**44)
    gc.collect()
    square(step_graphs, 2)
    square(step_graphs, 4, 3)
    square(step_graphs, 3, 5)
    assert (step_graphs.problem, step_graphs.captures, len(step_graphs._graphs)) == (None, 2, 2)
    square(step_graphs, 3)
    assert step_graphs.captures == 3


@pytest.mark.parametrize(
    ("fault", "message"), [("wrong", "did not match"), ("raises", r"a capture failed \(injected")]
)
def test_a_bad_graph_is_given_up_with_one_warning(model, demo, fault, message):
    def spoil(_, __, heads):
        if torch.cuda.is_current_stream_capturing():
            if fault == "raises":
                raise RuntimeError("injected")
            heads.neg_()

    requests = [cached(0), short(1)]
    with (
        model.parts.transformer.blocks[0].qkv.register_forward_hook(spoil),
        pytest.warns(UserWarning, match=f"without CUDA graphs: .*{message}") as warned,
    ):
        results = [answer(model, request) for request in requests]
    assert_as_on_the_cpu(results, demo, requests)
    assert len(warned) == 1 and model.fast_paths["cuda_graphs"].startswith("off: ")


def test_a_request_that_runs_out_of_device_memory_fails_alone(model, demo):
    def allocate(_, arguments):
        if len(arguments[0]) > 512 and 7 in arguments[1].logit_offsets.diff().tolist():
            torch.empty(2**44, dtype=torch.uint8, device="cuda")

    greedy = lown.Request("What?", [scene(0), scene(1)], gen_length=7, cache="prefix")
    requests = [cached(0, 3), greedy, cached(2, 3)]
    transformer = model.parts.transformer
    with transformer.register_forward_pre_hook(allocate):
        outcomes = dict(model.generate_stream(requests))
    assert "out of memory" in str(outcomes[1])
    assert_as_on_the_cpu([outcomes[0], outcomes[2]], demo, requests[::2])


@needs_dry_run
@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("make", [short, cached])
def test_a_warm_iteration_is_an_upload_a_replay_and_a_read(model, make, batch):
    events = events_of_a_step(model, [make(index, 7) for index in range(batch)], 4)
    assert [event.kind for event in events.launches] == ["copy", "graph", "copy"]
    assert len(events.syncs) == 1


@needs_dry_run
@pytest.mark.parametrize(
    ("make", "batch", "steps_before"),
    [(short, 1, 0), (short, 8, 1), (cached, 1, 1), (cached, 8, 1)],
)
def test_launches_a_layer_without_graphs(make, batch, steps_before):
    model = lown.load(FIRST_DEMO, "cuda", "float16", cuda_graphs=False)
    picture_cache(model.parts).capacity_bytes = 0  # so that both counts include any encoding
    requests = [make(index) for index in range(batch)]
    with_four = len(events_of_a_step(model, requests, steps_before).launches)
    del model.parts.transformer.blocks[3]
    with_three = len(events_of_a_step(model, requests, steps_before).launches)
    assert 9 <= with_four - with_three <= 10


@needs_dry_run
@pytest.mark.parametrize(("kernel", "launches"), [("attend", 4), ("flash", 0)])
def test_a_long_pass_takes_one_launch_a_layer_where_attend_is_chosen(monkeypatch, kernel, launches):
    import dry_cuda

    model = lown.load(FIRST_DEMO, "cuda", "float16")
    monkeypatch.setattr(model.parts.transformer.long_attention, "kernel", lambda *_: kernel)
    with (
        dry_cuda.values(False),
        repeated_iteration(model, short(0), "FULL", batch=8) as step,
        dry_cuda.log() as events,
    ):
        step()
    assert events.kernels["attention_kernel"] == launches
