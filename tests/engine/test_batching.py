import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import lown
from lown.decoding import transfer
from lown.engine.planning import make_plan
from lown.vision import sources
from support.first_demo import FIRST_DEMO
from support.helpers import answer, demo_request, scene
from support.requests import same


@pytest.mark.parametrize("batch_size", [3, 16])
def test_every_row_equals_its_solo_run(demo, solos, batch_size):
    requests, expected = zip(*solos, strict=True)
    same(demo.generate_batch(requests, batch_size), expected)


def test_threads_share_a_model(demo, solos):
    requests, expected = zip(*solos[::2], strict=True)
    with ThreadPoolExecutor(2) as pool:
        same(list(pool.map(lambda request: answer(demo, request), requests)), expected)


@pytest.mark.parametrize(
    ("budget", "most"),
    [({}, 4), ({"max_batch_tokens": 700}, 2), ({"max_cache_bytes": 2_400_000}, 3)],
)
def test_requests_wait_for_room(demo, live_states, budget, most):
    requests = [demo_request(index, cache="prefix", steps=4) for index in range(7)]
    results = demo.generate_batch(requests, 4, **budget)
    assert max(map(len, live_states)) == most
    same(results, [answer(demo, request) for request in requests])


def test_only_failed_certificates_pay_and_nothing_is_padded(demo, live_states):
    rows = []
    with demo.parts.transformer.register_forward_pre_hook(
        lambda _, args: rows.append(len(args[0]))
    ):
        demo.generate_batch([demo_request(index) for index in range(6)], 3)
    plan = make_plan(demo.parts, demo_request())
    lengths = {"full": plan.full_length, "text": plan.text_length}
    assert rows == [sum(lengths[view] for view in views) for views in live_states]
    assert any(len(set(views)) == 2 for views in live_states)


def test_images_are_read_only_a_batch_ahead(demo, live_states, monkeypatch):
    read_at, read_image = [], sources.read_image
    monkeypatch.setattr(
        sources, "read_image", lambda s: read_at.append(len(live_states)) or read_image(s)
    )
    demo.generate_batch([demo_request(steps=2, policy="baseline", stop=[])] * 8, 2)
    # Each pair joins two iterations after the last, and is read while that one runs.
    joins_at = [0, 0, 2, 2, 4, 4, 6, 6]
    assert all(join - 2 <= read <= join for read, join in zip(read_at, joins_at, strict=True))


@pytest.mark.parametrize("budget", [{"max_batch_tokens": 400}, {"max_cache_bytes": 900_000}])
def test_what_can_never_fit_is_refused_before_any_work(demo, live_states, budget):
    too_large = lown.Request("What?", [scene(0), scene(1)], cache="dual")
    with pytest.raises(ValueError, match=f"request 1: .*raise {next(iter(budget))}"):
        demo.generate_batch([demo_request(), too_large], **budget)
    assert live_states == []


def test_a_file_that_fails_on_admission_spares_the_rest(demo, tmp_path):
    cut = tmp_path / "cut.jpg"
    scene(0).save(cut)
    cut.write_bytes(cut.read_bytes()[:-300])
    outcomes = dict(
        demo.generate_stream([demo_request(), lown.Request("What?", [cut]), demo_request()])
    )
    assert isinstance(outcomes[1], OSError) and "cut.jpg" in str(outcomes[1])
    assert outcomes[0].text == outcomes[2].text != ""


class Uploads(TorchDispatchMode):
    """Logs each copy from the host to the meta device, whichever function makes it."""

    def __init__(self, log):
        super().__init__()
        self.log = log

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        from_host = any(torch.is_tensor(a) and a.is_cpu and a.dim() > 0 for a in args)
        if from_host and torch.is_tensor(result) and result.is_meta:
            self.log.append("upload")
        return result


@pytest.mark.parametrize("prunes", [(None, "zoo:0.01"), ("zoo:0.01", "redvtp:0.5")], ids=str)
def test_one_upload_and_one_read_an_iteration(demo, live_states, monkeypatch, prunes):
    """With the model on the meta device, any other read of it would raise."""
    model = lown.load(FIRST_DEMO, device="cpu", backend="reference")
    for module in (model.parts.transformer, model.parts.vision):
        module.to("meta")
    log = []

    def download(packed):
        assert packed.is_meta
        log.append("read")
        count = packed.shape[1]
        unmask = (np.arange(count) % 2 == 0) | (count < 8)
        return np.stack([np.full(count, 9), np.zeros(count, np.int64), unmask])

    monkeypatch.setattr(transfer, "download", download)
    options = {
        "gen_length": 8,
        "temperature": 0.5,
        "parallel": "factor:1",
        "cache": "dual",
        "policy": "period:2",
    }
    with Uploads(log):
        model.generate_batch([demo_request(prune=prune, **options) for prune in prunes])
    # The images go up before the first iteration. RedVTP prunes once, after it.
    pruning = ["upload"] if "redvtp:0.5" in prunes else []
    later_iterations = ["upload", "read"] * (len(live_states) - 1)
    assert log[log.index("read") + 1 :] == pruning + later_iterations and later_iterations


def test_each_request_is_charged_its_share_of_the_time(demo, monkeypatch):
    """The clock moves only in a forward, by a second for each row."""
    clock = [0.0]

    def tick(_, args):
        clock[0] += len(args[0])

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    with demo.parts.transformer.register_forward_pre_hook(tick):
        results = demo.generate_batch([demo_request(0), demo_request(1, steps=6)])
    plan = make_plan(demo.parts, demo_request())
    for cost in (result.cost for result in results):
        rows = cost.full_forwards * plan.full_length + cost.text_forwards * plan.text_length
        assert cost.seconds == pytest.approx(rows)


@pytest.mark.parametrize(("length", "sizes"), [(20, [2, 1, 1, 1]), (21, [2, 2, 2, 2])])
def test_short_requests_may_get_half_of_a_shared_steps_time(
    demo, live_states, monkeypatch, length, sizes
):
    """On this clock a shared pass takes six seconds, and a pass of one request takes one."""
    clock = [0.0]

    def tick(*_):
        clock[0] += 6 if len(live_states[-1]) == 2 else 1

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    engine = lown.Engine(demo, favour_short=True)
    for total in (60, length):
        engine.add(lown.Request([9], gen_length=total - 1, stop=[]))
    with demo.parts.transformer.register_forward_pre_hook(tick):
        for _ in range(8):
            engine.step()
    assert [len(views) for views in live_states] == sizes * 2
