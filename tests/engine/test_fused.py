"""A Triton kernel is used only once it has matched its reference."""

import pytest

import lown
from lown.layers.fused import KERNEL_NAMES, checked_kernels
from lown_kernels.backends import triton_kernels
from tests.backends import TRITON, device_of
from tests.helpers import answer, demo_request, steps_of


@pytest.fixture(autouse=True)
def unchecked():
    checked_kernels.cache_clear()
    yield
    checked_kernels.cache_clear()


@pytest.mark.parametrize("backend", [TRITON])
@pytest.mark.parametrize("fault", ["did not match", "failed on"])
@pytest.mark.parametrize("name", KERNEL_NAMES)
def test_a_bad_kernel_is_named_once_and_left_out(demo, monkeypatch, backend, name, fault):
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
            model = lown.load("demo", device_of(backend), "float32", backend)
    assert sum("lown" in str(warning.message) for warning in warned) == 1
    in_use = [model.fast_paths[each] == "in use" for each in KERNEL_NAMES]
    assert in_use == [each != name for each in KERNEL_NAMES]
    request = demo_request(gen_length=5, cache="prefix", stop=[])
    assert steps_of(answer(model, request)) == steps_of(answer(demo, request))
