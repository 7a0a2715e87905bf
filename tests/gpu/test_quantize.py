"""Quantised layers and adapters on the GPU's fast paths."""

import os

import pytest
import torch
from safetensors.torch import save_file

import lown
from lown.layers.precisions import QUANTIZED_LAYERS
from lown.models.loading import FAMILIES
from support.checkpoints import load_tiny
from support.first_demo import FIRST_DEMO
from support.gpu import ON_THE_FAST_PATHS, cached, events_of_a_step, needs_dry_run, short
from support.helpers import answer, demo_request, steps_of
from support.weights import logits

pytestmark = ON_THE_FAST_PATHS


@pytest.mark.parametrize(
    ("quantize", "error"), [("int8", 0.02), ("fp8", 0.1), ("int4", 0.25), ("w8a8", 0.03)]
)
def test_a_quantised_model_keeps_every_fast_path(demo, quantize, error):
    pytest.importorskip(QUANTIZED_LAYERS[quantize].library or "torch")
    if quantize == "int4" and "DRY_CUDA_BUILD" in os.environ:
        pytest.skip("the dry run cannot compute bitsandbytes' CUDA kernels")
    if quantize == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs sm_89")
    model = lown.load(FIRST_DEMO, "cuda", quantize=quantize)
    dense = logits(demo)
    assert (logits(model).cpu() - dense).norm() < error * dense.norm()
    answer(model, demo_request(gen_length=6, policy="period:99", stop=[]))
    assert model.graphs.captures == 1
    assert set(model.fast_paths.values()) == {"in use"}


@pytest.mark.parametrize("family", FAMILIES)
def test_w8a8_gives_every_family_the_cpus_weights_and_logits(family, tiny_folder):
    ours, theirs = (load_tiny(tiny_folder(family), on, quantize="w8a8") for on in ("cuda", "cpu"))
    assert set(ours.fast_paths.values()) == {"in use"}
    blocks = (model.parts.transformer.blocks.state_dict() for model in (ours, theirs))
    torch.testing.assert_close(*blocks, rtol=0, atol=0, check_device=False)
    assert (logits(ours).cpu() - logits(theirs)).norm() < 0.02 * logits(theirs).norm()


def test_w8a8_gives_the_same_tokens_in_a_batch_under_graphs():
    requests = [cached(0, 4), short(0, 4)]
    model = lown.load(FIRST_DEMO, "cuda", "float32", quantize="w8a8")
    eager = lown.load(FIRST_DEMO, "cuda", "float32", quantize="w8a8", cuda_graphs=False)
    alone = [answer(eager, request) for request in requests]
    assert [*map(steps_of, model.generate_batch(requests))] == [*map(steps_of, alone)]
    assert model.graphs.captures == 1


@needs_dry_run
@pytest.mark.parametrize("quantize", ["w8a8", "fp8"])
def test_only_attentions_output_takes_a_launch_to_round(quantize):
    model = lown.load(FIRST_DEMO, "cuda", quantize=quantize, cuda_graphs=False)
    names = [event.short_name for event in events_of_a_step(model, [short(0)], 1).launches]
    first, second = [index for index, name in enumerate(names) if name == "rotary_kernel"][:2]
    assert second - first == 10 and names[first:second].count("quantize_rows_kernel") == 1


@pytest.mark.parametrize(
    ("quantize", "needed", "card"), [("fp8", 89, (8, 6)), ("w8a8", 80, (7, 5))]
)
def test_an_older_card_is_refused_before_the_model_is_looked_for(
    monkeypatch, quantize, needed, card
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: card)
    with pytest.raises(ValueError, match=rf"'{quantize}'.*sm_{needed}.*is sm_{card[0]}{card[1]}"):
        lown.load("no-such-folder", "cuda", quantize=quantize)


def test_under_fp8_the_tower_keeps_the_familys_dtype():
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs sm_89")
    for dtype, tower_dtype in ((None, torch.float16), ("bfloat16", torch.bfloat16)):
        model = lown.load(FIRST_DEMO, "cuda", dtype, "reference", quantize="fp8")
        assert (model.dtype, model.parts.vision.newline.dtype) == (torch.bfloat16, tower_dtype)
        assert "purple" in answer(model, demo_request(steps=1, policy="baseline")).text


def test_an_adapter_merges_as_on_the_cpu(tmp_path, demo):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 3}')
    name = "base_model.model.model.layers.0.self_attn.v_proj.lora_{}.weight"
    factors = {name.format("A"): torch.randn(2, 64), name.format("B"): torch.randn(64, 2)}
    save_file(factors, tmp_path / "adapter_model.safetensors")
    models = [
        lown.load(FIRST_DEMO, device, "float32", adapter=tmp_path) for device in ("cuda", "cpu")
    ]
    on_gpu, on_cpu, base = (m.parts.transformer.blocks[0].qkv.weight.cpu() for m in (*models, demo))
    torch.testing.assert_close(on_gpu, on_cpu)
    assert not torch.equal(on_gpu, base)


def test_weights_that_cannot_fit_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (10**5, 10**9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", torch.cuda.memory_allocated)
    with pytest.raises(OSError, match=r"cuda:0 has 0\.1 MB free.*quantize=int4"):
        lown.load(FIRST_DEMO, "cuda")
