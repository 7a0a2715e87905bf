"""`attend` on every backend, against a dense softmax in float64."""

import itertools
import random

import pytest
import torch

from lown_kernels import KVViews, attend, attend_batch, tune_attention
from lown_kernels.reference.attention import cudnn_attention
from support.backends import BACKENDS, TRITON, device_of, on

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def dense(queries, keys, values, offsets, starts, lengths):
    output = torch.zeros(queries.shape, dtype=torch.float64)
    group = queries.shape[1] // keys.shape[1]
    for (begin, end), start, length in zip(
        itertools.pairwise(offsets), starts, lengths, strict=True
    ):
        k, v = (
            t[start : start + length].double().repeat_interleave(group, 1) for t in (keys, values)
        )
        scores = torch.einsum("qhd,khd->hqk", queries[begin:end].double(), k)
        weights = (scores / queries.shape[2] ** 0.5).softmax(-1)
        output[begin:end] = torch.einsum("hqk,khd->qhd", weights, v)
    return output


def run(backend, queries, keys, values, offsets, starts, lengths, index_dtype=torch.int64):
    spans = [torch.tensor(span, dtype=index_dtype) for span in (offsets, starts, lengths)]
    longest = max((end - begin for begin, end in itertools.pairwise(offsets)), default=0)
    tensors = (on(backend, tensor) for tensor in (queries, keys, values, *spans))
    return attend(*tensors, longest, backend).cpu()


def check(backend, *arguments, **options):
    output, queries = run(backend, *arguments, **options), arguments[0]
    assert (output.dtype, output.is_contiguous()) == (queries.dtype, True)
    tolerance = TOLERANCES[queries.dtype]
    torch.testing.assert_close(output.double(), dense(*arguments), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seed", range(18))
def test_random_requests(backend, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = list(TOLERANCES)[seed % 3]
    head_dim = (16, 32, 64, 80, 128, 8)[seed // 3]
    kv_heads, group = rng.choice([(1, 1), (2, 1), (1, 3), (2, 2)])
    tokens = rng.choice([40, 200, 800])  # the last is split
    counts = [rng.choice([0, 1, 7, 33, 64, 70]) for _ in range(rng.randint(1, 3))]
    offsets = list(itertools.accumulate([rng.choice([0, 0, 2]), *counts]))
    lengths = [rng.choice([0, 1, 32, tokens, rng.randint(1, tokens)]) for _ in counts]
    starts = [rng.randint(0, tokens - length) for length in lengths]
    queries = 2 * torch.randn(offsets[-1] + rng.choice([0, 3]), kv_heads * group, head_dim)
    # An arena starts uninitialised, so nothing outside a request's range may be used.
    arena = torch.full((2, tokens, kv_heads, head_dim), torch.nan)
    for start, length in zip(starts, lengths, strict=True):
        arena[:, start : start + length].normal_()
    index_dtype = rng.choice([torch.int32, torch.int64])
    arguments = (queries.to(dtype), *arena.to(dtype), offsets, starts, lengths)
    check(backend, *arguments, index_dtype=index_dtype)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", list(TOLERANCES), ids=str)
def test_split_keys_whose_shares_differ_greatly(backend, dtype):
    torch.manual_seed(0)
    queries, keys, values = torch.randn(5, 2, 32), *torch.randn(2, 1100, 1, 32)
    keys[700:710] *= 8
    tensors = (tensor.to(dtype) for tensor in (queries, keys, values))
    check(backend, *tensors, [0, 3, 4, 5], [0, 9, 0], [1100, 3, 0])


@pytest.mark.parametrize("backend", BACKENDS)
def test_any_strides(backend):
    torch.manual_seed(0)
    side_by_side = torch.randn(20, 6, 16).split(2, 1)
    heads_first = torch.randn(3, 2, 20, 16).transpose(1, 2)
    every_other = torch.randn(3, 20, 2, 33)[..., 1::2]
    for tensors in (side_by_side, heads_first, every_other):
        check(backend, *tensors, [0, 9, 20], [0, 9], [9, 11])


@pytest.mark.parametrize("backend", BACKENDS)
def test_many_requests_and_none(backend):
    torch.manual_seed(0)
    tensors = torch.randn(3, 40, 1, 16)
    check(backend, *tensors, list(range(41)), list(range(39, -1, -1)), list(range(1, 41)))
    check(backend, *tensors, [0], [], [])
    check(backend, tensors[0, :0], *tensors[1:], [0, 0], [0], [5])


@pytest.mark.parametrize("backend", BACKENDS)
def test_keys_past_two_to_the_31_elements(backend):
    device, stride = device_of(backend), 2**22
    memory = torch.empty(2**31 + 4 * stride, dtype=torch.float16, device=device)
    keys = memory.as_strided((516, 1, 16), (stride, 16, 1))
    keys[513:] = torch.tensor([1.0, 2.0, 6.0], device=device).view(3, 1, 1)
    spans = (torch.tensor(span, device=device).int() for span in ([0, 1], [513], [3]))
    output = attend(keys.new_zeros(1, 1, 16), keys, keys, *spans, 1, backend)
    assert output.flatten().tolist() == [3.0] * 16


@pytest.mark.parametrize("backend", BACKENDS)
def test_straight_from_the_arena(backend):
    torch.manual_seed(0)
    device = device_of(backend)
    views = KVViews(2, 2, 16, capacity_tokens=90, dtype=torch.float32, device=device)
    handles = [views.allocate(30, 5), views.allocate(40, 7)]
    views.storage.copy_(torch.randn(2, 2, 90, 2, 16))
    chosen = list(zip(handles, ("text", "full"), strict=True))
    starts, lengths = torch.tensor([views.span(*each) for each in chosen], device=device).T
    queries, offsets = torch.randn(6, 2, 16), torch.tensor([0, 3, 6], device=device)
    output = attend(queries.to(device), *views.storage[1], offsets, starts, lengths, 3, backend)
    for (handle, view), rows, ours in zip(chosen, queries.split(3), output.split(3), strict=True):
        keys, values = (tensor.cpu() for tensor in views.view(handle, view, 1))
        expected = dense(rows, keys, values, [0, 3], [0], [len(keys)])
        torch.testing.assert_close(ours.cpu(), expected.float())


OUTSIDE = [(599, 2), (-1, 2), (0, -1), (2**40, 1), (0, 2**40)]


@pytest.mark.parametrize("backend", [TRITON])
@pytest.mark.parametrize(("start", "length"), OUTSIDE)
def test_triton_marks_a_range_outside_the_keys(backend, start, length):
    queries, keys = torch.ones(2, 1, 16), torch.ones(600, 1, 16)
    output = run(backend, queries, keys, keys, [0, 1, 2], [start, 0], [length, 4])
    assert output[0].isnan().all() and output[1].eq(1).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"queries": torch.zeros(4, 32)}, r"queries must be \[rows, heads, head_dim\]"),
        ({"queries": torch.zeros(4, 2, 256)}, "head_dim from 1 to 128"),
        ({"keys": torch.zeros(600, 2, 16).half()}, "keys must be torch.float32"),
        ({"keys": torch.zeros(600, 3, 16)}, "kv_heads dividing 2"),
        ({"keys": torch.zeros(600, 2, 16, device="meta")}, "keys is on meta"),
        ({"values": torch.zeros(8, 2, 16)}, "values must have shape"),
        ({"query_offsets": [0, 4]}, "query_offsets must be a tensor"),
        ({"query_offsets": torch.tensor([0, 5])}, "must ascend"),
        ({"key_lengths": torch.tensor([1, 1])}, r"key_lengths must have shape \[1\]"),
        ({"max_queries": torch.tensor(4)}, "max_queries must be an integer"),
        ({"backend": "flash"}, "backend must be one of"),
        *(
            ({"key_starts": torch.tensor([s]), "key_lengths": torch.tensor([n])}, "there are 600")
            for s, n in OUTSIDE
        ),
    ],
)
def test_bad_arguments(changes, message):
    arguments = {
        "queries": torch.zeros(4, 2, 16),
        "keys": torch.zeros(600, 2, 16),
        "values": torch.zeros(600, 2, 16),
        "query_offsets": torch.tensor([0, 4]),
        "key_starts": torch.tensor([0]),
        "key_lengths": torch.tensor([9]),
        "max_queries": 4,
    }
    with pytest.raises(ValueError, match=message):
        attend(**arguments | changes)


@pytest.mark.parametrize("backend", BACKENDS)
def test_it_is_a_registered_op_that_compiles(backend):
    def arguments(rows):
        spans = map(torch.tensor, ([0, 2, rows], [0, 3], [3, rows - 3]))
        return (*(on(backend, t) for t in (*torch.randn(3, rows, 2, 16), *spans)), rows, backend)

    checks = torch.library.opcheck(torch.ops.lown.attend.default, arguments(7))
    assert set(checks.values()) == {"SUCCESS"}
    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for given in (arguments(7), arguments(11)):
        torch.testing.assert_close(compiled(*given), attend(*given))


@pytest.mark.parametrize("backend", [TRITON])
@pytest.mark.parametrize("kernel", ["flash", "attend", "cudnn"])
@pytest.mark.parametrize(("batch", "tokens", "kv_heads"), [(1, 1, 2), (3, 21, 2), (2, 35, 1)])
def test_each_sequence_of_a_batch_attends_to_itself(backend, kernel, batch, tokens, kv_heads):
    torch.manual_seed(0)
    heads = torch.randn(batch, tokens, 2 + 2 * kv_heads, 24).half()
    inputs = heads.split([2, kv_heads, kv_heads], dim=2)
    output = attend_batch(*(on(backend, each) for each in inputs), kernel).cpu()
    for index in range(batch):
        expected = dense(*(each[index] for each in inputs), [0, tokens], [0], [tokens])
        torch.testing.assert_close(output[index].double(), expected, atol=4e-3, rtol=4e-3)


def test_torch_takes_our_call_of_cudnn():
    queries, keys = (torch.empty(2, 9, heads, 16, device="meta") for heads in (4, 2))
    assert cudnn_attention(queries, keys, keys).shape == queries.shape


BATCH = torch.ones(2, 5, 4, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: attend_batch(BATCH, BATCH, BATCH, "math"), "kernel must be one of flash"),
        (lambda: attend_batch(BATCH[0], BATCH, BATCH), r"queries must be \[batch, tokens"),
        (lambda: attend_batch(BATCH, BATCH[:, 1:], BATCH), r"keys must be \[batch, tokens"),
        (lambda: attend_batch(BATCH, BATCH[:, :, 1:], BATCH), "kv_heads dividing 4"),
        (lambda: tune_attention([(1, 8)], 4, 3, 8, "cpu"), "kv_heads must divide 4"),
        (lambda: tune_attention([(1, 8), (2, 4)], 4, 4, 8, "cpu"), "shapes must differ"),
        (lambda: tune_attention([(1, 8)], 4, 4, 8, "cpu", calls=0), "calls must be at least 1"),
    ],
)
def test_bad_arguments_of_a_batch_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
