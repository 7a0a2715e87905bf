"""The two ops on a GPU: no synchronisation, graph capture, devices and streams."""

from types import SimpleNamespace

import pytest
import torch

import lown
from lown_kernels import certify_and_select, predict
from lown_kernels.backends import triton_kernels
from lown_kernels.ops import prediction, selection
from lown_kernels.plans import Plan, Plans
from support.first_demo import FIRST_DEMO
from support.gpu import needs_dry_run, sync_mode
from support.step import full_step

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


def test_a_graph_filters_by_the_values_that_it_is_replayed_with():
    def sample(logits, top_k, top_p):
        options = {"temperature": 2.0, "seed": 1, "tempered": True, "return_argmax": True}
        return predict(logits, top_k=top_k, top_p=top_p, **options)

    torch.manual_seed(0)
    first = (torch.randn(2, 9001).bfloat16(), torch.tensor([0, 0]), torch.ones(2))
    second = (3 * first[0].flip(1), torch.tensor([50, 0]), torch.tensor([0.9, 0.3]))
    inputs = [tensor.cuda() for tensor in first]
    sample(*inputs)  # compiles
    with sync_mode("error"):
        sample(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = sample(*inputs)
    for tensor, new in zip(inputs, second, strict=True):
        tensor.copy_(new)
    graph.replay()
    torch.testing.assert_close(outputs, sample(*second), check_device=False, rtol=1e-4, atol=0)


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


@pytest.fixture
def planned(monkeypatch):
    """The arguments of each call that a plan has served. Both ops start with no plans."""
    if not triton_kernels().launching._KEEPS_BUILDS:
        pytest.skip("this Triton's launches are not planned")
    served, run = [], Plan.run
    monkeypatch.setattr(Plan, "run", lambda plan, given: served.append(given) or run(plan, given))
    for module in (prediction, selection):
        monkeypatch.setattr(module, "_plans", Plans())
    return served


def test_a_plan_serves_only_calls_with_its_signature(planned):
    """Each call is made on three sets of tensors, of which the first passes one tensor twice."""
    calls = [
        lambda t: predict(t.logits),
        lambda t: predict(t.logits, banned=[t.logits[0, 0].argmax().item()], score="margin"),
        lambda t: predict(t.logits[:, 1:], temperature=t.heat[:, :4].clone(), seed=3),
        lambda t: predict(t.logits, temperature=t.heat, seed=4, confidence=False),
        lambda t: predict(t.logits[0, :2], top_k=t.k, return_argmax=True),
        lambda t: predict(t.logits[0, :2], temperature=2.0, top_p=t.heat[:, 0], seed=5),
        lambda t: predict(t.logits[0, :2], temperature=2.0, top_p=0.3, seed=5, tempered=True),
        lambda t: certify_and_select(*t.step, 1, accept="factor:1").unmask,
        lambda t: certify_and_select(*t.step, 2, fresh=True, parallel="threshold:0.5").unmask,
        lambda t: certify_and_select(*t.step, t.k, fresh=True, return_order=True).order,
        lambda t: certify_and_select(*t.step, 1, fresh=True, parallel=t.heat[:, :2]).unmask,
        lambda t: certify_and_select(*t.step, 1, fresh=True, parallel=t.heat.T[:2, :2]).unmask,
    ]

    def tensors(seed, device):
        torch.manual_seed(seed)
        anchor = torch.randint(50, (2, 5)).to(device)
        text = anchor + (torch.rand(2, 5) < 0.3).to(device) if seed else anchor
        step = (text, anchor, torch.rand(2, 5).to(device), anchor * 0 - 1, anchor >= 0)
        logits, heat, k = torch.randn(2, 5, 300), torch.rand(2, 5), torch.randint(1, 4, (2,))
        return SimpleNamespace(
            step=step, logits=logits.to(device), heat=heat.to(device), k=k.to(device)
        )

    for call in calls:
        for seed in range(3):
            planned.clear()
            ours, expected = (call(tensors(seed, device)) for device in ("cuda", "cpu"))
            torch.testing.assert_close(ours, expected, check_device=False, rtol=1e-3, atol=1e-5)
        assert len(planned) == 1
    with pytest.raises(ValueError, match=r"^k "):
        certify_and_select(*tensors(1, "cuda").step, 1.0, accept="factor:1")


def test_the_engines_selection_runs_from_a_plan(planned, monkeypatch):
    model = lown.load(FIRST_DEMO, "cuda", cuda_graphs=False)
    first = model.generate("What is here?", gen_length=3, stop=[])
    planned.clear()
    monkeypatch.delattr(selection, "_checked")  # which any call with no plan needs
    second = model.generate("What is here?", gen_length=3, stop=[])
    assert second.tokens == first.tokens
    assert any(arguments[0].dtype == torch.int64 for arguments in planned)


def test_a_plan_is_not_reused_for_other_strides_or_dtypes():
    torch.manual_seed(0)
    logits = torch.randn(8, 8, device="cuda")
    for same_shape in (logits, logits.T, logits.half(), logits.bfloat16(), logits.half().T):
        assert torch.equal(predict(same_shape)[0].cpu(), predict(same_shape.cpu())[0])


@needs_dry_run
def test_a_list_of_bans_is_uploaded_once():
    import dry_cuda

    logits = torch.randn(2, 50, device="cuda")
    predict(logits, banned=[1, 2])
    with dry_cuda.log() as events:
        predict(logits, banned=[1, 2])
    assert len(events.launches) == 2
    with pytest.raises(ValueError, match="each id in banned"):
        predict(logits[:, :2], banned=[1, 2])
