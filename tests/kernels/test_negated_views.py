"""A view such as `z.conj().imag` holds the negatives of its values, and a flag that says so."""

import pytest
import torch

import lown_kernels as ops
from support.backends import BACKENDS, on


def negated(tensor):
    """Return the same values, with the same strides, as such a view."""
    return tensor if tensor.dtype == torch.bool else torch._neg_view(-tensor)


def sampled(logits, banned, temperature, seed, backend):
    return ops.predict(logits, banned=banned, temperature=temperature, seed=seed, backend=backend)


def decided(text, anchor, confidence, response, candidates, k, rule, backend):
    tensors = (text, anchor, confidence, response, candidates)
    return ops.certify_and_select(*tensors, k, accept=rule, log=False, backend=backend).unmask


def calls():
    torch.manual_seed(0)
    rows, sure = torch.randn(2, 16), torch.rand(2, 16) ** 0.1
    tokens, numbers = torch.arange(1, 33).view(2, 16), torch.tensor([2, 3])
    rule, heads = torch.tensor([[0.0, 0.95]] * 2), torch.randn(2, 3, 16)
    ranges = (torch.tensor([0, 2]), torch.tensor([1]), torch.tensor([1]))
    return {
        sampled: (rows, rows.argmax(1), torch.ones(2), numbers),
        decided: (tokens, tokens, sure, -tokens, tokens > 0, numbers, rule),
        ops.select_top: (rows, tokens > 0, numbers),
        ops.select_confident: (sure, tokens > 0, rule),
        ops.quantize_rows: (rows,),
        ops.w8a8_matmul: (*ops.quantize_rows(rows), *ops.quantize_rows(sure), torch.ones(2)),
        ops.add_rms_norm: (rows, sure, rows[0], 1e-5),
        ops.swiglu: (rows,),
        ops.rotate_and_store: (heads, torch.rand(2, 2, 1, 16), 1),
        ops.attend: (heads, heads, heads, *ranges, 2),
    }


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("op", calls(), ids=lambda op: op.__name__)
def test_any_argument_may_be_a_negated_view(backend, op):
    arguments = [on(backend, argument) for argument in calls()[op]]
    expected = op(*arguments, backend=backend)  # on a GPU, this also makes a plan
    for place, argument in enumerate(arguments):
        if isinstance(argument, torch.Tensor):
            changed = [*arguments[:place], negated(argument), *arguments[place + 1 :]]
            torch.testing.assert_close(op(*changed, backend=backend), expected)
