"""The fused layer kernels and their references, against the formulas in float64."""

import random

import pytest
import torch

from lown_kernels import add_rms_norm, rotate_and_store, swiglu
from support.backends import TRITON, on

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
pytestmark = [
    pytest.mark.parametrize("backend", ["reference", TRITON]),
    pytest.mark.parametrize("seed", range(12)),
]


def assert_rounded(actual, exact, dtype):
    assert actual.dtype == dtype
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close(actual.cpu().double(), exact, atol=tolerance, rtol=tolerance)


def test_add_rms_norm(backend, seed):
    rng, dtype = random.Random(seed), DTYPES[seed % 3]
    torch.manual_seed(seed)
    rows, width = rng.choice([1, 5, 70]), (1, 64, 200, 4096)[seed // 3]
    # The squares of the larger values overflow float16.
    hidden = (rng.choice([0.003, 1, 500]) * torch.randn(rows, 2 * width)).to(dtype)[:, ::2]
    update = None if seed % 4 == 3 else (hidden * torch.rand(rows, width)).to(dtype)
    weight = torch.randn(width).to(dtype)
    exact = hidden.double() + (0 if update is None else update.double())
    scale = (exact.square().mean(1, keepdim=True) + 1e-5).rsqrt()

    tensors = (on(backend, tensor) for tensor in (hidden, update, weight))
    total, normed = add_rms_norm(*tensors, 1e-5, backend=backend)
    assert_rounded(total, exact, dtype)
    assert_rounded(normed, exact * scale * weight.double(), dtype)


def test_rotate_and_store(backend, seed):
    rng, dtype = random.Random(seed), DTYPES[seed % 3]
    torch.manual_seed(seed)
    rows, half = rng.choice([1, 5, 37]), (4, 16, 40, 64)[seed // 3]
    query_heads, kv_heads = rng.choice([(1, 1), (4, 4), (6, 2)])
    heads = torch.randn(rows, query_heads + 2 * kv_heads, 2 * half).to(dtype)
    angles = 7 * torch.rand(rows, 1, half)
    cos, sin = (f(angles).to(rng.choice([dtype, torch.float32])) for f in (torch.cos, torch.sin))
    rotary = torch.cat([cos, cos, -sin, sin], -1).view(rows, 2, 1, 2 * half)
    turned = torch.complex(*heads.double().chunk(2, -1)) * torch.complex(cos.double(), sin.double())
    exact = torch.cat([turned.real, turned.imag], -1)
    exact[:, -kv_heads:] = heads[:, -kv_heads:]
    arena = on(backend, torch.zeros(3, 2, 50, kv_heads, 2 * half, dtype=dtype))
    slots = torch.randperm(50)[:rows]
    cache = (arena[1], on(backend, slots)) if seed % 2 else (None, None)

    given = on(backend, heads.clone())
    results = rotate_and_store(given, on(backend, rotary), kv_heads, *cache, backend=backend)
    assert torch.equal(given.cpu(), heads)
    with_batch_axis = rotate_and_store(
        given[None], on(backend, rotary[None]), kv_heads, backend=backend
    )
    assert torch.equal(torch.cat(with_batch_axis, 2)[0], torch.cat(results, 1))
    assert [result.shape[1] for result in results] == [query_heads, kv_heads, kv_heads]
    assert_rounded(torch.cat(results, 1), exact, dtype)
    expected_arena = torch.zeros(arena.shape, dtype=dtype)
    if seed % 2:
        expected_arena[1, :, slots] = torch.stack(results[1:]).cpu()
    assert torch.equal(arena.cpu(), expected_arena)


def test_swiglu(backend, seed):
    rng, dtype = random.Random(seed), DTYPES[seed % 3]
    torch.manual_seed(seed)
    rows, width = rng.choice([1, 3, 19]), (1, 128, 1000, 4304)[seed // 3]
    gate_up = (rng.choice([1, 30]) * torch.randn(rows, 2 * width)).to(dtype)
    gate, up = gate_up.double().chunk(2, 1)
    exact = gate / (1 + (-gate).exp()) * up
    assert_rounded(swiglu(on(backend, gate_up), backend=backend), exact, dtype)
