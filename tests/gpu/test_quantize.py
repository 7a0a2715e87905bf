"""Quantised layers and adapters on the GPU's fast paths."""

import os

import pytest
import torch
from safetensors.torch import save_file

import lown
from tests.gpu.helpers import ON_THE_FAST_PATHS
from tests.helpers import answer, demo_request
from tests.models.weights import logits

pytestmark = ON_THE_FAST_PATHS


@pytest.mark.parametrize(("quantize", "error"), [("int8", 0.02), ("fp8", 0.1), ("int4", 0.25)])
def test_a_quantised_model_keeps_every_fast_path(demo, quantize, error):
    pytest.importorskip("bitsandbytes" if quantize == "int4" else "torchao")
    if quantize == "int4" and "DRY_CUDA_BUILD" in os.environ:
        pytest.skip("the dry run cannot compute bitsandbytes' CUDA kernels")
    if quantize == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs sm_89")
    model = lown.load("demo", "cuda", quantize=quantize)
    dense = logits(demo)
    assert (logits(model).cpu() - dense).norm() < error * dense.norm()
    answer(model, demo_request(gen_length=6, policy="period:99", stop=[]))
    assert model.graphs.captures == 1
    assert set(model.fast_paths.values()) == {"in use"}


def test_fp8_is_refused_on_an_older_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (8, 6))
    with pytest.raises(ValueError, match=r"'fp8'.*sm_89.*is sm_86"):
        lown.load("demo", "cuda", quantize="fp8")


def test_an_adapter_merges_as_on_the_cpu(tmp_path, demo):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 3}')
    name = "base_model.model.model.layers.0.self_attn.v_proj.lora_{}.weight"
    factors = {name.format("A"): torch.randn(2, 64), name.format("B"): torch.randn(64, 2)}
    save_file(factors, tmp_path / "adapter_model.safetensors")
    models = [lown.load("demo", device, "float32", adapter=tmp_path) for device in ("cuda", "cpu")]
    on_gpu, on_cpu, base = (m.parts.transformer.blocks[0].qkv.weight.cpu() for m in (*models, demo))
    torch.testing.assert_close(on_gpu, on_cpu)
    assert not torch.equal(on_gpu, base)


def test_weights_that_cannot_fit_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (10**5, 10**9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", torch.cuda.memory_allocated)
    with pytest.raises(OSError, match=r"cuda:0 has 0\.1 MB free.*quantize=int4"):
        lown.load("demo", "cuda")
