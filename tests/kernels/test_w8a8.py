"""`w8a8_matmul` against exact integer arithmetic, and `W8A8Linear` against a dense layer."""

import copy
import random

import pytest
import torch
from torch import nn

from lown_kernels import W8A8Linear, cpu_matmul, quantize_rows, swiglu, tune_w8a8, w8a8_matmul
from lown_kernels.backends import triton_kernels
from support.backends import BACKENDS, TRITON, device_of, on

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
on_every_backend = pytest.mark.parametrize("backend", BACKENDS)


def random_operand(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8), torch.rand(shape[:-1]) / 50


def exact(values, scales, weight_values, weight_scales, bias, dtype):
    sums = (values.double() @ weight_values.double().T).float()  # float64 holds every such sum
    result = sums * scales[..., None] * weight_scales
    return (result if bias is None else result + bias.float()).to(dtype)


def matmul(backend, *arguments):
    return w8a8_matmul(*(on(backend, each) for each in arguments), backend=backend).cpu()


@on_every_backend
@pytest.mark.parametrize("sizes", [(1, 1, 1), (5, 1, 3), (1, 70, 3), (5, 70, 1), (1, 70, 1)])
def test_an_axis_of_1_may_have_any_stride(backend, sizes):
    num_rows, width, outputs = sizes
    operands = [*random_operand(num_rows, width), *random_operand(outputs, width)]
    for odd_stride in (0, 1, 999):
        for index in (0, 2):
            shape = operands[index].shape
            strides = [
                odd_stride if size == 1 else usual
                for size, usual in zip(shape, (width, 1), strict=True)
            ]
            operands[index] = operands[index].as_strided(shape, strides)
        arguments = (*operands, None, torch.float32)
        assert torch.equal(matmul(backend, *arguments), exact(*arguments))


@on_every_backend
@pytest.mark.parametrize("seed", range(15))
def test_the_matmul_is_exact(backend, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = [(), (1,), (33,), (2, 35), (530,)][seed % 5]
    width = rng.choice([1, 64, 100, 128] if seed % 5 == 4 else [1, 64, 191, 256, 1088, 2049])
    outputs = 2050 if seed == 1 else rng.choice([1, 17, 128, 130])
    values, scales = random_operand(*shape, width + 3)
    weight_values, weight_scales = random_operand(outputs, width)
    if seed % 2:
        weight_values = weight_values.T.contiguous().T
    bias = torch.randn(2 * outputs).to(rng.choice(DTYPES))[::2] if seed % 4 else None
    arguments = (values[..., 3:], scales, weight_values, weight_scales, bias, DTYPES[seed % 3])
    torch.testing.assert_close(matmul(backend, *arguments), exact(*arguments), rtol=0, atol=0)


def extremes(width):
    """Rows of 127 and of -127, whose sums are far past what float32 or int16 holds exactly."""
    values = torch.tensor([[127], [-127]], dtype=torch.int8).repeat(1, width)
    values[0, 0] = 126
    return values, torch.ones(2), values, torch.ones(2), None, torch.float32


@on_every_backend
@pytest.mark.parametrize("width", [4096, 18944])
def test_the_largest_values_neither_saturate_nor_round(backend, width):
    assert torch.equal(matmul(backend, *extremes(width)), exact(*extremes(width)))


def test_the_callers_autocast_changes_nothing():
    with torch.autocast("cpu"):
        result = matmul("cpp", *extremes(4096))
    assert torch.equal(result, exact(*extremes(4096)))


@pytest.mark.parametrize("case", ["sound", "saturates", "no VNNI", "no oneDNN"])
def test_onednn_is_used_only_where_it_is_fast_and_exact(case, monkeypatch):
    int_mm, widths = torch._int_mm, []

    def library(first, second):
        widths.append(first.shape[1])
        if case != "saturates":
            return int_mm(first, second)
        # Without VNNI, pairs of products of an unsigned and a signed byte are added in int16.
        pairs = ((first.int() + 128)[:, :, None] * second).unflatten(1, (-1, 2)).sum(2)
        return (pairs.clamp(-(2**15), 2**15 - 1).sum(1) - 128 * second.sum(0)).int()

    monkeypatch.setattr(torch, "_int_mm", library)
    monkeypatch.setattr(cpu_matmul, "has_vnni", lambda: case != "no VNNI")
    monkeypatch.setattr(cpu_matmul, "_is_exact", cpu_matmul._is_exact.__wrapped__)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", case != "no oneDNN")
    assert torch.equal(matmul("cpp", *extremes(4096)), exact(*extremes(4096)))
    assert (4096 in widths) == (case == "sound")


def candidates(backend, interpreted_targets):
    from lown_kernels.gpu.launching import architecture
    from lown_kernels.gpu.w8a8 import candidates_for

    device = torch.device(device_of(backend))
    targets = interpreted_targets if device.type == "cpu" else [architecture(device)]
    return {candidate for target in targets for candidate in candidates_for(target)}


def assert_exact_under(candidate, backend, operands, dtype):
    expected = exact(*operands, dtype)
    result = torch.full_like(expected, torch.nan, device=device_of(backend))
    triton_kernels().launch_w8a8(*(on(backend, each) for each in operands), result, candidate)
    assert torch.equal(result.cpu(), expected), candidate


@pytest.mark.parametrize("backend", [TRITON])
def test_every_candidate_gives_the_same_bits(backend):
    torch.manual_seed(0)
    operands = (*random_operand(290, 320), *random_operand(144, 320), torch.randn(144).half())
    for candidate in candidates(backend, [80, 90, 120, "gfx942"]):
        assert_exact_under(candidate, backend, operands, torch.float16)


@pytest.mark.parametrize("backend", [TRITON])
@pytest.mark.parametrize("seed", range(9))
def test_descriptors_and_torchs_matmul_take_any_shape_and_layout(backend, seed, monkeypatch):
    monkeypatch.setattr("lown_kernels.gpu.w8a8._MAX_INT_MM_ROWS", 64)
    rng = random.Random(seed)
    torch.manual_seed(seed)
    width, offset = rng.choice([1, 64, 100, 272]), rng.choice([0, 3])
    values, scales = random_operand([1, 16, 131][seed // 3], width)
    values = values.new_empty(offset + values.numel())[offset:].view_as(values).copy_(values)
    weight_values, weight_scales = random_operand(rng.choice([1, 16, 130]), width)
    if seed % 2:
        weight_values = weight_values.T.contiguous().T
    bias = torch.randn(len(weight_values)) if seed % 4 else None
    operands = (values, scales, weight_values, weight_scales, bias)
    for candidate in candidates(backend, [90]):
        if not str(candidate).startswith("tile"):
            assert_exact_under(candidate, backend, operands, DTYPES[seed % 3])


@pytest.mark.parametrize("backend", [TRITON])
@pytest.mark.parametrize("far", ["values", "weight_values", "result"])
def test_rows_that_start_past_2_to_the_31(backend, far):
    device, stride = device_of(backend), 2**23 - 16  # the longest that is read without a copy
    (values, scales), (weight_values, weight_scales) = (random_operand(330, 64) for _ in range(2))
    expected = exact(values, scales, weight_values, weight_scales, None, torch.float16)
    tensors = {"values": values, "weight_values": weight_values, "result": expected * 0}
    tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
    memory = tensors[far].new_empty(330 * stride)
    tensors[far] = memory.as_strided(tensors[far].shape, (stride, 1)).copy_(tensors[far])
    kernels = triton_kernels()
    kernels.launch_w8a8(
        **tensors,
        scales=scales.to(device),
        weight_scales=weight_scales.to(device),
        bias=None,
        candidate=kernels.choose_w8a8(330, tensors["weight_values"], torch.float16),
    )
    assert torch.equal(tensors["result"].cpu(), expected)


@on_every_backend
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_layer_stays_near_the_dense_one_beside_an_outlier(backend, dtype):
    torch.manual_seed(0)
    dense = nn.Linear(200, 70).to(device_of(backend), dtype)
    rows = torch.randn(2, 4, 200).to(dense.weight)
    rows[0, 1, 5], rows[0, 2], rows[0, 3, 9] = 30_000, 0, torch.nan
    layer = W8A8Linear.from_linear(dense, backend)
    result = layer(rows)
    assert (result.dtype, result.shape, result.requires_grad) == (dtype, (2, 4, 70), False)

    expected = nn.functional.linear(rows.float(), dense.weight.float(), dense.bias.float())
    errors = (result - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.isnan().nonzero().tolist() == [[0, 3]] and result[0, 3].isnan().all()
    assert errors.nan_to_num().max() < 0.025
    assert torch.equal(result[0, 2], dense.bias)
    assert torch.equal(layer(rows[1, 2]), result[1, 2])  # a row's bits are the same in any batch


def test_the_rotation_saves_the_columns_beside_an_outlier():
    torch.manual_seed(0)
    dense, rows = nn.Linear(256, 64, bias=False), torch.randn(8, 256)
    dense.weight.data[:, 0], rows[:, 0] = 0, 60
    unrotated = (rows * 127 / 60).round() * 60 / 127
    error = (W8A8Linear.from_linear(dense)(rows) - dense(rows)).norm()
    assert error < 0.7 * (dense(unrotated) - dense(rows)).norm()


def test_a_layer_is_saved_copied_and_cast_like_any_module():
    dense = nn.Linear(100, 30)
    dense.weight.data *= 1e-6  # scales that float16 could not hold
    layer, rows = W8A8Linear.from_linear(dense), torch.randn(3, 100)
    restored = W8A8Linear(100, 30)
    restored.load_state_dict(layer.state_dict())
    assert torch.equal(restored(rows), layer(rows))
    halved = copy.deepcopy(layer).half()
    assert torch.equal(halved.scales, layer.scales) and layer.scales.min() > 0
    assert "in_features=100, out_features=30, bias=True" in repr(halved)

    gate_up = torch.randn(3, 200).half()
    assert torch.equal(halved(swiglu(gate_up, "w8a8")), halved(swiglu(gate_up)))
    assert halved(swiglu(gate_up, "w8a8")).dtype == torch.float16


def test_a_cpu_has_nothing_to_tune():
    assert tune_w8a8([(4096, 4096)], "cpu") == {}


@on_every_backend
def test_no_rows(backend):
    assert matmul(backend, *random_operand(2, 0, 64), *random_operand(5, 64)).shape == (2, 0, 5)


ROWS, WEIGHT = random_operand(2, 64), random_operand(3, 64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: w8a8_matmul(*quantize_rows(torch.ones(2, 64), "fp8"), *WEIGHT), "torch.int8"),
        (lambda: w8a8_matmul(ROWS[0], ROWS[1][:, None], *WEIGHT), r"scales must have shape \[2\]"),
        (lambda: w8a8_matmul(ROWS[0], ROWS[1].half(), *WEIGHT), "scales must be torch.float32"),
        (lambda: w8a8_matmul(*ROWS, WEIGHT[0].T, WEIGHT[1]), r"\[outputs, 64\], not \[64, 3\]"),
        (lambda: w8a8_matmul(*ROWS, WEIGHT[0], ROWS[1]), r"weight_scales must have shape \[3\]"),
        (lambda: w8a8_matmul(*ROWS, WEIGHT[0].to("meta"), WEIGHT[1]), "weight_values is on meta"),
        (lambda: w8a8_matmul(*ROWS, *WEIGHT, ROWS[1]), r"bias must have shape \[3\]"),
        (lambda: w8a8_matmul(*ROWS, *WEIGHT, dtype=torch.int32), "dtype must be"),
        (lambda: w8a8_matmul(*random_operand(1, 2**17), *WEIGHT), "width from 1 to 65536"),
        (lambda: W8A8Linear(100, 3)(torch.ones(2, 99)), r"rows must be \[..., 100\], not \[2, 99"),
        (lambda: W8A8Linear.from_linear(nn.Conv1d(1, 1, 1)), "must be an nn.Linear, not Conv1d"),
        (lambda: W8A8Linear.from_linear(nn.Linear(1, 1).double()), "the layer's weight must be"),
        (lambda: tune_w8a8([(0, 64)], "cpu"), "out_features must be at least 1"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
