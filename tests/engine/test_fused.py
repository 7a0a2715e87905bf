"""A Triton kernel is used only once it has matched its reference."""

import threading
from contextlib import nullcontext

import pytest

import lown
from lown.layers.fused import KERNEL_NAMES, STEP_OPS, LayerKernels, checked_kernels
from lown.layers.transformer import Transformer
from lown.models import warm_up
from lown_kernels.backends import triton_kernels
from lown_kernels.plans import Plans
from support.backends import TRITON, device_of
from support.first_demo import FIRST_DEMO
from support.helpers import answer, one_layer, steps_of
from support.weights import logits


@pytest.fixture(autouse=True)
def unchecked():
    checked_kernels.cache_clear()
    yield
    checked_kernels.cache_clear()


def assert_same_steps(model, request):
    expected = answer(one_layer(lown.load(FIRST_DEMO, "cpu")), request)
    assert steps_of(answer(one_layer(model), request)) == steps_of(expected)


@pytest.mark.parametrize("backend", [TRITON])
@pytest.mark.parametrize(
    ("name", "fault"),
    [*((name, "did not match") for name in KERNEL_NAMES), ("attend", "failed on")],
)
def test_a_bad_kernel_is_named_once_and_left_out(monkeypatch, backend, name, fault):
    attribute = "launch_attention" if name == "attend" else name
    kernel = getattr(triton_kernels(), attribute)

    def bad(*arguments):
        if fault == "failed on":
            raise RuntimeError("out of resource: shared memory")
        outputs = kernel(*arguments)
        if name != "rotate_and_store":
            (outputs[-1] if isinstance(outputs, tuple) else outputs)[-1] *= 1.01
        elif arguments[3] is not None:  # only what it stores is wrong
            arguments[3][1, 0] += 1
        return outputs

    monkeypatch.setattr(triton_kernels(), attribute, bad)
    with pytest.warns(UserWarning, match=f"without its {name} kernel: it {fault}") as warned:
        for _ in range(2):
            model = lown.load(FIRST_DEMO, device_of(backend), "float32", backend)
    assert sum("lown" in str(warning.message) for warning in warned) == 1
    in_use = [model.fast_paths[each] == "in use" for each in KERNEL_NAMES]
    assert in_use == [each != name for each in KERNEL_NAMES]
    request = lown.Request("What is here?", gen_length=3, cache="prefix", stop=[])
    assert_same_steps(model, request)


@pytest.mark.parametrize("backend", [TRITON])
@pytest.mark.parametrize("name", [None, "add_rms_norm", "swiglu", "quantize_rows", "w8a8_matmul"])
def test_a_bad_eight_bit_kernel_is_left_out(monkeypatch, backend, name):
    def bad(*arguments):
        outputs = kernel(*arguments)
        if name == "w8a8_matmul":
            arguments[5][-1] *= 1.01
        elif isinstance(rows := outputs[1] if name == "add_rms_norm" else outputs, tuple):
            rows.values[-1, :8] = 0
        return outputs

    if name:
        attribute = "launch_w8a8" if name == "w8a8_matmul" else name
        kernel = getattr(triton_kernels(), attribute)
        monkeypatch.setattr(triton_kernels(), attribute, bad)
    with pytest.warns(match=f"without its {name} kernel") if name else nullcontext():
        model = lown.load(FIRST_DEMO, device_of(backend), "float32", backend, quantize="w8a8")
    names = [*KERNEL_NAMES, "quantize_rows", "w8a8_matmul"]
    assert [each for each in names if model.fast_paths[each] != "in use"] == [name] * bool(name)
    expected = logits(one_layer(lown.load(FIRST_DEMO, "cpu", quantize="w8a8")))
    assert (logits(one_layer(model)).cpu() - expected).norm() < 0.005 * expected.norm()


@pytest.mark.parametrize("backend", [TRITON])
@pytest.mark.parametrize("name", STEP_OPS)
def test_a_bad_op_of_the_step_is_left_out(monkeypatch, backend, name):
    attribute, first_output = {
        "predict": ("launch_prediction", lambda arguments: arguments[5]),
        "predict_constrained": ("launch_constrained", lambda arguments: arguments[-3]),
        "certify_and_select": ("launch_selection", lambda arguments: arguments[2][0]),
    }[name]
    kernel = getattr(triton_kernels(), attribute)

    def bad(*arguments):
        launched = kernel(*arguments)
        first_output(arguments).fill_(3)
        return launched

    monkeypatch.setattr(triton_kernels(), attribute, bad)
    monkeypatch.setattr(Plans, "find", lambda *_: None)
    with pytest.warns(UserWarning, match=f"without its {name} kernel: it did not match"):
        model = lown.load(FIRST_DEMO, device_of(backend), "float32", backend, cuda_graphs=False)
    assert [model.fast_paths[op] == "in use" for op in STEP_OPS] == [op != name for op in STEP_OPS]
    assert_same_steps(model, lown.Request("What is here?", gen_length=3, stop=[]))
    if name == "predict_constrained":
        assert_same_steps(model, lown.Request("What?", gen_length=2, one_of=["red", "blue"]))


@pytest.mark.parametrize("backend", [TRITON])
def test_the_kernels_compile_while_the_weights_load(monkeypatch, backend):
    meeting = threading.Barrier(2, timeout=60)  # which breaks unless both are under way at once
    load = Transformer.load
    monkeypatch.setattr(Transformer, "load", lambda *given: (meeting.wait(), load(*given)))
    monkeypatch.setattr(warm_up, "checked_kernels", lambda *_: (meeting.wait(), checked)[1])
    checked = LayerKernels()
    assert (
        lown.load(FIRST_DEMO, device_of(backend), None, backend).parts.transformer.kernels
        is checked
    )
