import sys
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file

import lown
from lown.layers import quantized
from lown.layers.precisions import QUANTIZED_LAYERS, check_quantize, device_problem
from lown.models.loading import FAMILIES
from support.checkpoints import load_tiny
from support.first_demo import FIRST_DEMO
from support.helpers import answer, demo_request, has_the_facts, scene, steps_of
from support.weights import Stored, logits

CPU = torch.device("cpu")
# The rounding error of a product of normal values, as a share of its norm.
ERRORS = {"int8": (0.002, 0.012), "int4": (0.05, 0.13), "fp8": (0.02, 0.06), "w8a8": (0.004, 0.016)}


def fused_layer(quantize, tensors, dtype=torch.float32):
    names = [name.removesuffix(".weight") for name in tensors if name.endswith(".weight")]
    weights = [tensors[f"{name}.weight"] for name in names]
    with torch.device("meta"):
        layer = QUANTIZED_LAYERS[quantize](
            weights[0].shape[1], [len(w) for w in weights], f"{names[0]}.bias" in tensors
        )
    layer.load(Stored(tensors), names, CPU, dtype)
    return layer


@pytest.mark.parametrize("columns", [128, 80])
@pytest.mark.parametrize("quantize", ERRORS)
def test_each_part_of_a_fused_layer_is_rounded_into_its_place(quantize, columns, monkeypatch):
    if quantize == "fp8" and torch.__version__ < "2.7":
        pytest.skip("this torch has no float8 product on a CPU")
    torch.manual_seed(0)
    tensors = {}
    for name, rows, size in (("q", 48, 1.0), ("k", 16, 0.01), ("v", 32, 30.0)):
        tensors[f"{name}.weight"] = size * torch.randn(rows, columns)
        tensors[f"{name}.bias"] = 4 * size * torch.randn(rows)
    tensors["q.weight"][3] = 0
    states = torch.randn(20, columns)
    states[5] = 0  # as the rows that pad a graph may be

    whole = fused_layer(quantize, tensors)(states)
    lowest, highest = ERRORS[quantize]
    for name, actual in zip("qkv", whole.split([48, 16, 32], 1), strict=True):
        product = states @ tensors[f"{name}.weight"].T
        error = (actual - tensors[f"{name}.bias"] - product).norm() / product.norm()
        assert lowest < error < highest

    monkeypatch.setattr(quantized, "_ELEMENTS_AT_ONCE", 5 * columns)
    in_pieces = fused_layer(quantize, tensors)
    assert torch.equal(in_pieces(states), whole)
    # A row's result does not depend on the rows beside it.
    beside_a_giant = in_pieces(torch.cat([1e4 * states[:1], states[1:]]))
    assert torch.equal(beside_a_giant[1:], whole[1:])


def test_int8_does_not_overflow_float16_where_the_dense_product_does_not():
    layer = fused_layer("int8", {"w.weight": torch.full((16, 64), 0.01)}, torch.float16)
    result = layer(torch.full((1, 64), 1000.0, dtype=torch.float16))
    assert result[0].tolist() == pytest.approx([640] * 16, rel=0.01)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_stays_near_its_dense_logits(family, tiny, tiny_folder):
    dense = logits(tiny(family))
    errors = [
        (logits(load_tiny(tiny_folder(family), quantize=quantize)) - dense).norm() / dense.norm()
        for quantize in ("int8", "int4", "w8a8")
    ]
    assert 0 < errors[0] < 0.05 and 3 * errors[0] < errors[1] < 0.5
    assert 0 < errors[2] < 0.05


@pytest.mark.parametrize(("quantize", "share"), [("int8", 0.27), ("int4", 0.15), ("w8a8", 0.27)])
def test_only_the_blocks_shrink_and_the_demo_still_answers(demo, quantize, share):
    model = lown.load(FIRST_DEMO, "cpu", quantize=quantize)
    assert (model.quantize, demo.quantize) == (quantize, None)

    def block_bytes(each):
        return sum(weight.nbytes for weight in each.parts.transformer.blocks.parameters())

    assert block_bytes(model) < share * block_bytes(demo)
    for module in (
        lambda p: p.transformer.head,
        lambda p: p.transformer.embedding,
        lambda p: p.vision,
    ):
        torch.testing.assert_close(
            module(model.parts).state_dict(), module(demo.parts).state_dict(), rtol=0, atol=0
        )
    requests = [demo_request(0), demo_request(1, cache="prefix")]
    alone = [answer(model, request) for request in requests]
    # The demo has several ways to say each fact, and rounding may choose another.
    assert has_the_facts(alone[0].text)
    assert [*map(steps_of, model.generate_batch(requests))] == [*map(steps_of, alone)]


def test_w8a8_batches_caches_and_prunes_with_no_extra(monkeypatch):
    for library in ("torchao", "bitsandbytes"):
        monkeypatch.setitem(sys.modules, library, None)
    model = lown.load(FIRST_DEMO, "cpu", quantize="w8a8")
    requests = [
        demo_request(0, cache="dual", block_length=16, accept="factor:1"),
        demo_request(0, prune="redvtp:0.9", accept="factor:1"),
        demo_request(0, prune="zoo:0.9", cache="prefix", accept="factor:1"),
    ]
    results = model.generate_batch(requests)
    assert all("purple square" in result.text for result in results)
    assert [*map(steps_of, results)] == [steps_of(answer(model, each)) for each in requests]


def test_w8a8_gives_the_same_logits_when_compiled(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    torch.compiler.reset()
    logits_of = []
    for compile in (False, True):
        model = lown.load(FIRST_DEMO, "cpu", quantize="w8a8", compile=compile)
        logits_of.append(model.prepare("What?", scene(0))([model.mask_id] * 5, True))
    assert torch.equal(*logits_of)


@pytest.mark.parametrize(
    ("capability", "amd_name", "problem"),
    [
        ((6, 1), None, "sm_80 or later, and Card is sm_61"),
        ((7, 5), None, "sm_80 or later, and Card is sm_75"),
        ((8, 0), None, None),
        ((12, 0), None, None),
        ((10, 3), "gfx1030", "gfx1030 has none"),
        ((9, 4), "gfx942:sramecc+:xnack-", None),
    ],
)
def test_w8a8_needs_integer_tensor_cores(monkeypatch, capability, amd_name, problem):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Card")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: Mock(gcnArchName=amd_name))
    monkeypatch.setattr(torch.version, "hip", amd_name and "7.0")
    if problem is None:
        assert device_problem("w8a8", torch.device("cuda")) is None
    else:
        with pytest.raises(ValueError, match=f"'w8a8' needs .*{problem}; use 'int8'"):
            check_quantize("w8a8", torch.device("cuda"), torch.float16)


def test_fp8_on_sm_89_names_the_torch_that_it_needs(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 9))
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.6.0"))
    with pytest.raises(ValueError, match=r"needs torch 2\.7 or later on sm_89.*2\.6\.0.*'w8a8'"):
        check_quantize("fp8", torch.device("cuda"), torch.bfloat16)


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_a_quantised_block_compiles_as_one_graph(quantize):
    block = lown.load(FIRST_DEMO, "cpu", "bfloat16", quantize=quantize).parts.transformer.blocks[0]
    states = torch.randn(7, 64, dtype=torch.bfloat16)
    compiled = torch.compile(block.gate_up, fullgraph=True, backend="eager")
    assert torch.equal(compiled(states), block.gate_up(states))


def test_the_dense_matrix_is_never_read_whole(demo_copy, monkeypatch):
    from lown.checkpoints.files import StoredTensor

    read = StoredTensor.read
    sizes = []

    def recording(self, *rows):
        piece = read(self, *rows)
        if self.key.startswith("model.layers.") and "proj" in self.key:
            sizes.append(piece.numel())
        return piece

    monkeypatch.setattr(StoredTensor, "read", recording)
    monkeypatch.setattr(quantized, "_ELEMENTS_AT_ONCE", 1024)
    lown.load(demo_copy, "cpu", quantize="int8")
    stored = load_file(demo_copy / "model.safetensors")
    matrices = [t for n, t in stored.items() if n.startswith("model.layers.") and "proj" in n]
    assert max(sizes) == 1024 and sum(sizes) == sum(t.numel() for t in matrices)


@pytest.mark.parametrize(
    ("quantize", "message"),
    [("int-8", "did you mean 'int8'"), (True, "unknown quantize"), ("fp8", "'fp8'.*sm_89.*cpu")],
)
def test_a_bad_precision_is_refused_before_the_model_is_looked_for(quantize, message):
    with pytest.raises(ValueError, match=message):
        lown.load("no-such-folder", "cpu", quantize=quantize)


@pytest.mark.parametrize(("quantize", "library"), [("int8", "torchao"), ("int4", "bitsandbytes")])
def test_a_missing_library_names_the_extra(quantize, library, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ValueError, match=rf"{library}.*pip install .\.\[quantize\]"):
        lown.load(FIRST_DEMO, "cpu", quantize=quantize)


def test_a_library_that_computes_wrongly_is_refused(monkeypatch):
    monkeypatch.setattr("bitsandbytes.matmul_4bit", lambda x, *_, **__: x.new_zeros(len(x), 64))
    with pytest.raises(ValueError, match="bitsandbytes gave a wrong matmul"):
        lown.load(FIRST_DEMO, "cpu", quantize="int4")


def test_int4_does_not_let_its_library_ask_the_hub_for_a_kernel(tmp_path, monkeypatch, caplog):
    """As it is imported on some CPUs, bitsandbytes does what this stand-in does."""
    (tmp_path / "asks_the_hub.py").write_text(
        "import logging\n"
        "try:\n"
        "    from kernels import get_kernel\n"
        "    get_kernel()\n"
        "except ImportError:\n"
        "    logging.getLogger('bitsandbytes.backends.cpu.ops').warning('from kernels-community')\n"
    )
    requests = []
    kernels = SimpleNamespace(get_kernel=lambda: requests.append("a kernel"))
    lown.load(FIRST_DEMO, "cpu", quantize="int4")  # imports the real library
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "kernels", kernels)
    monkeypatch.setattr(QUANTIZED_LAYERS["int4"], "library", "asks_the_hub")
    lown.load(FIRST_DEMO, "cpu", quantize="int4")
    assert sys.modules.pop("asks_the_hub") and sys.modules["kernels"] is kernels
    assert not requests and not caplog.records
