"""A backward pass gives the reference's gradient or an error, for every op and every input."""

import pytest
import torch

import lown_kernels as ops
from support.backends import BACKENDS, device_of

NO_GRADIENT = "computes no gradient"


def attend(queries, keys, values, backend):
    spans = (torch.tensor(each, device=keys.device) for each in ([0, 2], [0], [2]))
    return ops.attend(queries, keys, values, *spans, 2, backend)


def w8a8_matmul(scales, weight_scales, bias, backend):
    values = torch.ones(2, 64, dtype=torch.int8, device=bias.device)
    return ops.w8a8_matmul(values, scales, values, weight_scales, bias, torch.float32, backend)


def rounded_norm(hidden, weight, backend):
    return ops.add_rms_norm(hidden, None, weight, 1e-5, "w8a8", backend)[1].scales


ROWS, HEADS = (2, 16), (2, 3, 16)
# Each gives one of an op's results. It is followed by the shapes of its inputs.
WITH_GRADIENT = {
    "sum": (lambda h, u, backend: ops.add_rms_norm(h, u, u[0], 1, None, backend)[0], ROWS, ROWS),
    "norm": (lambda *t, backend: ops.add_rms_norm(*t, 1e-5, None, backend)[1], ROWS, ROWS, (16,)),
    "swiglu": (ops.swiglu, ROWS),
    "rotated": (
        lambda *t, backend: ops.rotate_and_store(*t, 1, backend=backend)[1],
        HEADS,
        (2, 2, 1, 16),
    ),
}
WITHOUT_GRADIENT = {
    "attend": (attend, HEADS, HEADS, HEADS),
    "predict": (lambda logits, backend: ops.predict(logits, backend=backend)[1], ROWS),
    "quantize_rows": (lambda rows, backend: ops.quantize_rows(rows, "w8a8", backend)[1], ROWS),
    "w8a8_matmul": (w8a8_matmul, (2,), (2,), (2,)),
    "rounded norm": (rounded_norm, ROWS, (16,)),
    "rounded swiglu": (lambda rows, backend: ops.swiglu(rows, "w8a8", backend).scales, ROWS),
}
CASES = WITH_GRADIENT | WITHOUT_GRADIENT

pytestmark = pytest.mark.parametrize("backend", BACKENDS)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def random_inputs(name, backend):
    return [torch.randn(shape, device=device_of(backend)) for shape in CASES[name][1:]]


def gradient(result, source):
    """The loss also uses the source itself, so that a missing gradient would go unnoticed."""
    return torch.autograd.grad(result.sum() + source.sum(), source)[0]


@pytest.mark.parametrize("name", CASES)
def test_each_input_gets_the_references_gradient_or_an_error(backend, name):
    op, inputs = CASES[name][0], random_inputs(name, backend)
    plain = op(*inputs, backend=backend)  # on a GPU, the later calls repeat this one's plan
    for source in inputs:
        source.requires_grad_()
        result = op(*inputs, backend=backend)
        assert torch.equal(result, plain)
        if name in WITH_GRADIENT and backend != "triton":
            expected = gradient(op(*inputs, backend="reference"), source)
            assert torch.equal(gradient(result, source), expected)
        else:
            with pytest.raises(RuntimeError, match=NO_GRADIENT):
                gradient(result, source)
        source.requires_grad_(False)


@pytest.mark.parametrize("name", CASES)
def test_a_compiled_op_raises_only_in_the_backward_pass(backend, name):
    op, inputs = CASES[name][0], random_inputs(name, backend)
    source = inputs[-1].requires_grad_()
    result, plain = compiled(op)(*inputs, backend=backend), op(*inputs, backend=backend)
    assert torch.equal(result, plain)
    if name in WITH_GRADIENT and backend == "reference":
        torch.testing.assert_close(gradient(result, source), gradient(plain, source))
    else:
        with pytest.raises(RuntimeError, match=NO_GRADIENT):
            gradient(result, source)


def test_a_result_that_the_loss_does_not_use_is_no_obstacle(backend):
    def step(logits):
        rounded = ops.quantize_rows(logits, "fp8", backend)
        return (2 * logits).sum(), ops.predict(logits, backend=backend)[1], rounded.values

    logits = torch.randn(ROWS, device=device_of(backend), requires_grad=True)
    for run in (step, compiled(step)):
        assert (torch.autograd.grad(run(logits)[0], logits)[0] == 2).all()


def test_a_rounded_layer_in_a_trainable_model_runs_and_does_not_train(backend):
    first, second = (torch.nn.Linear(16, 16, device=device_of(backend)) for _ in range(2))
    rounded = ops.W8A8Linear.from_linear(second, backend)
    model = torch.nn.Sequential(first, rounded, torch.nn.ReLU(inplace=True))
    for run in (model, compiled(model)):
        result = run(torch.randn(ROWS, device=device_of(backend)))
        with pytest.raises(RuntimeError, match=f"w8a8_matmul {NO_GRADIENT}"):
            gradient(result, first.weight)


def test_no_gradient_is_lost_in_a_cache(backend):
    heads, rotary = random_inputs("rotated", backend)
    heads.requires_grad_()

    def store(heads):
        cache = heads.new_zeros(2, 2, 1, 16)
        ops.rotate_and_store(heads, rotary, 1, cache, torch.arange(2).to(heads.device), backend)
        return cache

    if backend == "triton":
        with pytest.raises(RuntimeError, match=f"with a cache {NO_GRADIENT}"):
            store(heads)
    else:
        assert (gradient(store(heads), heads)[:, 2] == 2).all()
    if backend != "reference":
        # torch 2.6 reports an error that is raised in a trace without its message.
        is_old = torch.__version__ < "2.7"
        message = "Observed exception" if is_old else f"with a cache {NO_GRADIENT}"
        with pytest.raises(RuntimeError, match=message):
            compiled(store)(heads)


def test_a_registered_op_refuses_an_input_that_needs_a_gradient(backend):
    rows = torch.randn(ROWS, device=device_of(backend), requires_grad=True)
    with pytest.raises(RuntimeError, match=f"torch.ops.lown.quantize_rows {NO_GRADIENT}"):
        torch.ops.lown.quantize_rows(rows, "w8a8", backend)
