"""What only a GPU can show. With --rehearse-gpu the same code runs on the CPU, as no evidence."""

from contextlib import contextmanager

import pytest
import torch

import lown
from lown.decoding import transfer
from lown_kernels import predict
from tests.backends import TRITON_DEVICE as DEVICE
from tests.conformance import cases
from tests.helpers import answer, demo_request, steps_of
from tests.kernels.step import full_step

pytestmark = pytest.mark.gpu
REAL = DEVICE == "cuda"


@pytest.fixture(autouse=True)
def exact_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@contextmanager
def sync_mode(mode):
    before = torch.cuda.get_sync_debug_mode() if REAL else None
    set_mode = torch.cuda.set_sync_debug_mode if REAL else lambda _: None
    set_mode(mode)
    try:
        yield
    finally:
        set_mode(before)


def step(logits, text, response, banned, backend="triton"):
    anchor, decision = full_step(logits, text, response, 2, backend, banned=banned)
    return anchor, decision.unmask, decision.order


def step_inputs(seed, device=DEVICE):
    torch.manual_seed(seed)
    logits = (3 * torch.randn(2, 8, 126349 if REAL else 5000)).bfloat16()
    inputs = (logits, logits.roll(1, 1).argmax(-1), torch.randint(2, (2, 8)), torch.tensor([0, 7]))
    return [tensor.to(device) for tensor in inputs]


def check_step(outputs, seed):
    expected = step(*step_inputs(seed, "cpu"), backend="reference")
    torch.testing.assert_close([output.cpu() for output in outputs], list(expected))


def test_bfloat16_ops_never_synchronise():
    inputs = step_inputs(0)
    step(*inputs)  # compiles
    with sync_mode("error"):
        outputs = step(*inputs)
        predict(inputs[0][0], banned=[1, 2], temperature=1.0, backend="triton")
    check_step(outputs, 0)


def test_graph_capture():
    inputs = step_inputs(0)
    outputs = step(*inputs)
    if REAL:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = step(*inputs)
    for tensor, new in zip(inputs, step_inputs(1), strict=True):
        tensor.copy_(new)
    if REAL:
        graph.replay()
    check_step(outputs if REAL else step(*inputs), 1)


def test_the_tensors_own_device_and_the_current_stream():
    device = torch.device("cuda", torch.cuda.device_count() - 1) if REAL else DEVICE
    stream = torch.cuda.Stream(device) if REAL else None
    with torch.cuda.stream(stream), torch.cuda.device(0 if REAL else -1):
        check_step(step(*step_inputs(2, device)), 2)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_16_bit_decode_synchronises_only_for_its_one_read(monkeypatch, dtype):
    model, download = lown.load("demo", DEVICE, dtype, "triton"), transfer.download

    def allowed_download(*tensors):
        with sync_mode("default"):
            return download(*tensors)

    monkeypatch.setattr(transfer, "download", allowed_download)
    requests = [
        demo_request(0, steps=12),
        demo_request(0, cache="dual", parallel="factor:1", prune="redvtp:0.9"),
    ]
    expected = model.generate_batch(requests)  # compiles
    with sync_mode("error"):
        results = model.generate_batch(requests)
    assert [*map(steps_of, results)] == [*map(steps_of, expected)]
    assert "corner" in results[0].text


@pytest.mark.parametrize("compile", [False, True])
def test_a_cached_decode_through_triton_and_the_views(demo, compile):
    request = demo_request(cache="dual", block_length=16, steps=24)
    result = answer(lown.load("demo", DEVICE, "float32", "triton", compile=compile), request)
    assert steps_of(result) == steps_of(answer(demo, request))
    assert any(step.cached for step in result.trace)


@pytest.mark.parametrize(("family", "case"), cases.params(*cases.FAMILIES))
def test_conformance_in_float32(tiny, family, case):
    # The interpreter would take minutes a case on this vocabulary.
    model = tiny(family, DEVICE, "triton" if REAL else "cpp")
    cases.check_lown(answer(model, cases.request(family, case)), case["expected"]["lown"])
