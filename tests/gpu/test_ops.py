"""The two ops on a GPU: no synchronisation, graph capture, devices and streams."""

import pytest
import torch

from lown_kernels import predict
from tests.gpu.helpers import sync_mode
from tests.kernels.step import full_step

pytestmark = pytest.mark.gpu


def step(logits, text, response, banned, backend="triton"):
    anchor, decision = full_step(logits, text, response, 2, backend, banned=banned)
    return anchor, decision.unmask, decision.order


def step_inputs(seed, device="cuda"):
    torch.manual_seed(seed)
    logits = (3 * torch.randn(2, 8, 126349)).bfloat16()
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
    step(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = step(*inputs)
    for tensor, new in zip(inputs, step_inputs(1), strict=True):
        tensor.copy_(new)
    graph.replay()
    check_step(outputs, 1)


def test_the_tensors_own_device_and_the_current_stream():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    with torch.cuda.stream(torch.cuda.Stream(device)), torch.cuda.device(0):
        check_step(step(*step_inputs(2, device)), 2)


def test_a_kept_build_is_used_only_for_arguments_that_it_suits():
    """Each of these differs from the one before in something that Triton builds in."""
    torch.manual_seed(0)
    memory = torch.randn(4, 4400, device="cuda")
    layouts = [memory[:, :4096], memory[:, 1:4097], memory[:, :4095], memory[:, ::2], memory.half()]
    for logits in [*layouts, *layouts]:
        tokens, scores = predict(logits)
        expected = logits.cpu().double().log_softmax(1).max(1)
        assert tokens.tolist() == expected.indices.tolist()
        torch.testing.assert_close(scores.cpu().double(), expected.values, rtol=1e-4, atol=0)
