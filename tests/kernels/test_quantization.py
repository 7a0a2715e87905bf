"""`quantize_rows` against the recipe in float64, and the ops that round their own results."""

import random

import pytest
import torch

from lown_kernels import add_rms_norm, quantize_rows, rotate_and_store, swiglu
from support.backends import BACKENDS, device_of, on

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
H4 = torch.tensor([[1, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]], dtype=torch.float64)
H = torch.kron(H4, torch.kron(H4, H4)) / 8
on_every_backend = pytest.mark.parametrize("backend", BACKENDS)


@pytest.fixture(params=["w8a8", "fp8"])
def recipe(request, backend):
    is_gpu = device_of(backend) == "cuda"
    if request.param == "fp8" and is_gpu and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs sm_89")
    return request.param


def rotated(rows):
    padded = torch.nn.functional.pad(rows.double(), (0, -rows.shape[-1] % 64))
    return (padded.unflatten(-1, (-1, 64)) @ H).flatten(-2)


def quantized(rows, backend, recipe="w8a8"):
    return [tensor.cpu() for tensor in quantize_rows(on(backend, rows), recipe, backend)]


def assert_same_bits(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == theirs.dtype
        torch.testing.assert_close(
            ours.cpu().float(), theirs.cpu().float(), rtol=0, atol=0, equal_nan=True
        )


def random_rows(seed):
    """Rows of very different sizes, in some layout, with outliers."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    width = (1, 63, 64, 65, 200, 576, 4097)[seed % 7]
    shape = rng.choice([(), (1,), (3,), (2, 3), (70,)][: 3 if width > 200 else None])
    rows = torch.randn(*shape, 2 * width) * 10 ** (4 * torch.rand(*shape, 1) - 3)
    rows[torch.rand(rows.shape) < 0.002] = 30_000
    rows = rows.to(DTYPES[seed % 3])
    return rng.choice([rows[..., :width].contiguous(), rows[..., width:], rows[..., ::2]])


@on_every_backend
@pytest.mark.parametrize("seed", range(14))
def test_rows_follow_the_recipe_with_the_references_bits(backend, recipe, seed):
    rows = random_rows(seed)
    values, scales = quantized(rows, backend, recipe)
    exact, largest = (rotated(rows), 127) if recipe == "w8a8" else (rows.double(), 448)
    assert values.dtype == (torch.int8 if recipe == "w8a8" else torch.float8_e4m3fn)
    assert values.shape == exact.shape
    torch.testing.assert_close(scales, (exact.abs().amax(-1) / largest).float(), rtol=1e-6, atol=0)
    scaled = exact / scales[..., None]
    half_a_step = 0.5 if recipe == "w8a8" else scaled.abs().clamp(min=2**-6) / 16
    assert ((values.double() - scaled).abs() <= 1.001 * half_a_step).all()
    assert_same_bits([values, scales], quantized(rows, "reference", recipe))


@on_every_backend
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_zeros_stay_zero_and_what_is_not_finite_gives_nan(backend, recipe, dtype):
    torch.manual_seed(0)
    rows = torch.randn(7, 130).to(dtype)
    rows[1] = 0
    rows[2, 129], rows[3, 0], rows[4, 64], rows[5, 7] = torch.nan, torch.inf, -torch.inf, -torch.nan
    values, scales = quantized(rows, backend, recipe)
    assert scales[1] == 0 and scales.isnan().tolist() == [False] * 2 + [True] * 4 + [False]
    assert not values[1:6].float().any()
    for row in (0, 6):  # the others are as they would be alone
        assert_same_bits([values[row], scales[row]], quantized(rows[row], backend, recipe))


@on_every_backend
def test_a_tie_goes_to_the_even_integer(backend):
    wanted = torch.tensor([127, 0.5, 1.5, 2.5, -0.5, -1.5, -2.5, -126.5] + [0] * 56)
    values, scales = quantized(rotated(wanted).float(), backend)
    assert scales == 1 and values[:8].tolist() == [127, 0, 2, 2, 0, -2, -2, -126]


@on_every_backend
def test_the_extremes_of_a_dtype_do_not_overflow(backend):
    values, scales = quantized((65504 * H[5].sign()).half(), backend)
    assert scales.item() == pytest.approx(8 * 65504 / 127) and values.nonzero().tolist() == [[5]]
    values, scales = quantized(torch.full((64,), 1e-42), backend)
    assert 0 <= scales < 1e-38 and not values.any()


@on_every_backend
def test_rows_that_start_past_2_to_the_31(backend):
    stride = 2**23 - 16  # the longest that Triton reads without a copy
    memory = torch.empty(258 * stride, dtype=torch.float16, device=device_of(backend))
    rows = memory.as_strided((258, 64), (stride, 1))
    rows.copy_(torch.randn(258, 64))
    assert_same_bits(quantize_rows(rows, backend=backend), quantized(rows.cpu(), "reference"))


def test_threads_share_the_rows(two_threads):
    rows = torch.randn(301, 640)
    assert_same_bits(quantized(rows, "cpp"), quantized(rows, "reference"))


@on_every_backend
@pytest.mark.parametrize("seed", range(7))
def test_the_fused_ops_round_what_they_would_return(backend, recipe, seed):
    hidden = on(backend, random_rows(seed).clamp(-100, 100))
    update = hidden.flip(-1) if seed % 2 else None
    weight = torch.randn(hidden.shape[-1]).to(hidden)
    total, normed = add_rms_norm(hidden, update, weight, 1e-5, backend=backend)
    same_total, fused_norm = add_rms_norm(hidden, update, weight, 1e-5, recipe, backend)
    assert torch.equal(same_total, total)
    gate_up = torch.cat([hidden, hidden.flip(-1)], -1)
    gated, fused_gate = swiglu(gate_up, backend=backend), swiglu(gate_up, recipe, backend)
    assert_same_bits(fused_gate, quantize_rows(gated, recipe, backend))

    values, scales = quantize_rows(normed, recipe, backend)
    if hidden.is_cuda:  # two builds may sum the squares in different orders
        ours, theirs = (v.float() * s[..., None] for v, s in (fused_norm, (values, scales)))
        assert (ours - theirs).norm() <= 0.01 * theirs.norm()
    else:
        assert_same_bits(fused_norm, (values, scales))


@on_every_backend
def test_no_rows(backend):
    rows = on(backend, torch.empty(2, 0, 70))
    for values, scales in (
        quantize_rows(rows, backend=backend),
        add_rms_norm(rows, rows, rows.new_ones(70), 1e-5, "w8a8", backend)[1],
        swiglu(rows.repeat(1, 1, 2), "w8a8", backend),
    ):
        assert (values.shape, scales.shape) == ((2, 0, 128), (2, 0))


ROWS = torch.ones(2, 4)
HEADS, ROTARY = torch.ones(2, 3, 4), torch.ones(2, 2, 1, 4)
CACHE, SLOTS = torch.ones(2, 6, 1, 4), torch.arange(2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantize_rows([1.0]), "rows must be a tensor"),
        (lambda: quantize_rows(ROWS.double()), "rows must be torch.float32 or"),
        (lambda: quantize_rows(torch.tensor(1.0)), r"rows must be \[..., width\]"),
        (lambda: quantize_rows(torch.empty(1, 2**16 + 1)), "width from 1 to 65536"),
        (lambda: quantize_rows(ROWS, "int8"), "recipe must be 'w8a8' or 'fp8', not 'int8'"),
        (lambda: quantize_rows(ROWS, backend="cuda"), "backend must be one of"),
        (lambda: add_rms_norm(ROWS, ROWS[:1], ROWS[0], 0), r"update must have shape \[2, 4\]"),
        (lambda: add_rms_norm(ROWS, ROWS.half(), ROWS[0], 0), "update must be torch.float32"),
        (lambda: add_rms_norm(ROWS, None, ROWS, 0), r"weight must have shape \[4\]"),
        (lambda: add_rms_norm(ROWS, None, ROWS[0].to("meta"), 0), "weight is on meta"),
        (lambda: add_rms_norm(ROWS, None, ROWS[0], -1), "eps must be"),
        (lambda: add_rms_norm(ROWS, None, ROWS[0], 0, True), "quantize must be 'w8a8' or"),
        (lambda: rotate_and_store(HEADS[..., :3], ROTARY, 1), "an even head_dim"),
        (lambda: rotate_and_store(HEADS, ROTARY, 2), "kv_heads must be at least 1 and at most 1"),
        (lambda: rotate_and_store(HEADS, ROTARY[:1], 1), r"rotary must have shape \[2, 2, 1, 4\]"),
        (lambda: rotate_and_store(HEADS, ROTARY, 1, CACHE), "slots must be a tensor"),
        (lambda: rotate_and_store(HEADS, ROTARY, 1, None, SLOTS), "slots needs a cache"),
        (lambda: rotate_and_store(HEADS, ROTARY, 1, CACHE[:1], SLOTS), r"\[2, tokens, 1, 4\]"),
        (lambda: rotate_and_store(HEADS, ROTARY, 1, CACHE[:, ::2], SLOTS), "contiguous keys"),
        (lambda: rotate_and_store(HEADS, ROTARY, 1, CACHE, SLOTS[:1]), "slots must have shape"),
        (lambda: swiglu(ROWS[:, :3]), "even width, not 3"),
        (lambda: swiglu(ROWS, "fp4"), "quantize must be 'w8a8' or"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
