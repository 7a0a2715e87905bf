"""Whole decodes on the CUDA path, against the CPU's and upstream's."""

import itertools
import os
from dataclasses import replace

import pytest
import torch

import lown
from lown.decoding import transfer
from lown.layers.attention import SpanAttention
from lown.layers.batch import whole_sequences
from lown.models import warm_up
from lown.models.loading import FAMILIES
from lown_kernels import attend
from lown_kernels.backends import triton_kernels
from support import cases, toy_family
from support.first_demo import FIRST_DEMO
from support.gpu import ON_THE_FAST_PATHS, assert_as_on_the_cpu, needs_dry_run, sync_mode
from support.helpers import (
    answer,
    demo_request,
    describes_the_picture,
    forwards_of,
    has_the_facts,
    one_layer,
    predict_view,
    python,
    steps_of,
)
from support.requests import ragged_requests, toy_requests

pytestmark = ON_THE_FAST_PATHS
GRAPHS = pytest.mark.parametrize("graphs", [True, False], ids=["graphs", "eager"])


@pytest.mark.exhaustive
@GRAPHS
@pytest.mark.parametrize(("family", "case"), cases.params(*cases.FAMILIES))
def test_conformance_in_float32(tiny, family, case, graphs):
    model, expected = tiny(family, "cuda", graphs), case["expected"]
    cases.check_lown(answer(model, cases.request(family, case)), expected["lown"])
    baseline = answer(model, cases.request(family, case, policy="baseline"))
    assert baseline.tokens == expected["baseline"]["tokens"]


@pytest.mark.exhaustive
@GRAPHS
@pytest.mark.parametrize(("family", "case"), cases.params("llada-v", file="fast_dllm"))
def test_fast_dllm(tiny, family, case, graphs):
    result = answer(tiny(family, "cuda", graphs), cases.request(family, case, policy="baseline"))
    assert result.tokens == case["expected"]["tokens"]


def mixes():
    """Two short mixes run by default: between them they have both caches and both pruners."""
    for first, graphs in itertools.product(range(14), [True, False]):
        is_default = (first, graphs) in [(12, True), (11, False)]
        yield pytest.param(first, graphs, marks=[] if is_default else pytest.mark.exhaustive)


@pytest.mark.parametrize(("first", "graphs"), list(mixes()))
def test_random_mixes_of_options(demo, graphs, first):
    model = lown.load(FIRST_DEMO, "cuda", "float32", cuda_graphs=graphs)
    requests = ragged_requests()[first::14]
    assert_as_on_the_cpu(model.generate_batch(requests, 4), demo, requests)
    assert (model.fast_paths["cuda_graphs"] == "in use") == graphs


def test_certified_and_accepted_steps_replay(model, demo):
    request = demo_request(2, gen_length=8, accept="factor:1", stop=[])
    result = answer(model, request)
    assert_as_on_the_cpu([result], demo, [request])
    assert steps_of(result) != steps_of(answer(demo, replace(request, accept="all")))
    assert model.graphs.captures > 0


def test_a_family_with_biases_grouped_heads_and_shifted_logits(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "toy", toy_family.TOY)
    toy_family.write_checkpoint(tmp_path)
    model = one_layer(lown.load(tmp_path, "cuda", "float32"))
    cpu_model, requests = one_layer(lown.load(tmp_path, "cpu")), toy_requests()[::3]
    assert_as_on_the_cpu(model.generate_batch(requests), cpu_model, requests)
    assert model.graphs.captures > 0


@pytest.mark.parametrize(
    "dtype", ["float16", pytest.param("bfloat16", marks=pytest.mark.exhaustive)]
)
def test_a_16_bit_decode_synchronises_only_for_its_one_read(monkeypatch, dtype):
    model, download = one_layer(lown.load(FIRST_DEMO, "cuda", dtype, "triton")), transfer.download

    def allowed_download(tensor):
        # Tokens, confidences and what to unmask. A format adds its logprobs and its states.
        assert tensor.shape[0] in (3, 5)
        with sync_mode("default"):
            return download(tensor)

    monkeypatch.setattr(transfer, "download", allowed_download)
    requests = [
        demo_request(0, gen_length=6, stop=[]),
        demo_request(0, gen_length=6, cache="dual", parallel="factor:1", prune="redvtp:0.9"),
        demo_request(0, gen_length=2, one_of=["a red", "a blue"]),
    ]
    expected = model.generate_batch(requests)  # compiles
    with sync_mode("error"):
        results = model.generate_batch(requests)
    assert [*map(steps_of, results)] == [*map(steps_of, expected)]
    assert model.graphs.captures > 0


def test_a_float16_decode_describes_the_picture():
    model = lown.load(FIRST_DEMO, "cuda", "float16")
    assert has_the_facts(answer(model, demo_request(steps=2, policy="baseline")).text)


@pytest.mark.parametrize("compile", [pytest.param(False, marks=pytest.mark.exhaustive), True])
def test_a_cached_decode_through_triton_and_the_views(demo, compile):
    request = demo_request(cache="dual", gen_length=8, block_length=4, steps=4)
    result = answer(lown.load(FIRST_DEMO, "cuda", "float32", "triton", compile=compile), request)
    assert steps_of(result) == steps_of(answer(demo, request))
    assert any(step.cached for step in result.trace)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("heads", "head_dim"), [(2, 128), (6, 64), (2, 20)])
def test_torchs_16_bit_attention_against_float32(dtype, heads, head_dim):
    """Conformance runs in float32, which does not reach FlashAttention."""
    torch.manual_seed(0)
    tensors = torch.randn(700, heads + 4, head_dim).to(dtype).split([heads, 2, 2], 1)
    batch = whole_sequences([300, 400], torch.arange(700).numpy(), torch.arange(3).numpy())
    spans = map(torch.from_numpy, (batch.query_offsets, batch.key_starts, batch.key_lengths))
    expected = attend(*(tensor.float() for tensor in tensors), *spans, 400)
    attention = SpanAttention(batch)
    actual = attention(*torch.cat(tensors, 1).cuda().split([heads, 2, 2], 1), False)
    torch.testing.assert_close(
        actual.cpu().float(), expected, atol=torch.finfo(dtype).eps, rtol=0.02
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_forwards_against_float32(demo, dtype):
    model, request = lown.load(FIRST_DEMO, "cuda", dtype), demo_request(cache="prefix")
    on_gpu, on_cpu = forwards_of(model.parts, request), forwards_of(demo.parts, request)
    for view in ("full", "text", "full", "text"):  # the second of each is cached
        _, scores = predict_view(on_gpu, view)
        assert scores == pytest.approx(predict_view(on_cpu, view)[1], abs=0.1)


def test_zoo_scores_in_16_bits_against_float32(demo):
    torch.manual_seed(0)
    features = torch.randn(1, 50, 64).half()
    scores = lown.load(FIRST_DEMO, "cuda", "float16").parts.vision.sensitivity()(features.cuda())
    expected = demo.parts.vision.sensitivity()(features)
    torch.testing.assert_close(scores.cpu(), expected, rtol=1e-3, atol=0)


def test_the_head_is_padded_and_its_logits_are_not(model, demo):
    transformer, vocab = model.parts.transformer, demo.parts.transformer.config.vocab_size
    assert len(transformer.head.weight) == 128 > vocab
    torch.manual_seed(0)
    states = torch.randn(3, 64)
    logits = transformer.logits(states.cuda()).cpu()
    torch.testing.assert_close(logits, demo.parts.transformer.logits(states), atol=1e-4, rtol=1e-4)


def test_a_forward_leaves_every_attention_backend_to_other_threads(model):
    def attend_in_float64(*_):  # which only the math backend takes
        x = torch.ones(1, 1, 2, 8, dtype=torch.float64, device="cuda")
        outputs.append(torch.nn.functional.scaled_dot_product_attention(x, x, x).sum().item())

    outputs = []
    with model.parts.transformer.blocks[1].qkv.register_forward_hook(attend_in_float64):
        answer(model, demo_request(steps=1, policy="baseline"))
    assert outputs == [16]


def test_local_rank_with_one_visible_gpu(monkeypatch):
    if torch.cuda.device_count() > 1:
        pytest.skip("needs exactly one GPU")
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert lown.load(FIRST_DEMO).device == torch.device("cuda", 0)


def test_with_no_c_compiler_the_reference_runs(demo, tmp_path):
    environment = os.environ | {"CC": "/absent/cc", "TRITON_CACHE_DIR": str(tmp_path)}
    done = python(
        "-m", "lown", "generate", "--model", "demo", "--dtype", "float32", env=environment
    )
    assert done.returncode == 0 and describes_the_picture(done.stdout), done.stderr
    assert (
        done.stderr.count("needs a C compiler") == 1 and "(reference backend, cuda" in done.stderr
    )


@needs_dry_run
def test_bfloat16_on_a_card_before_sm_80(tiny_folder):
    program = (
        "import sys, lown; from lown.demo import PICTURE, PROMPT\n"
        "print(lown.load(sys.argv[1], backend='reference').dtype)\n"
        "model = lown.load('demo', dtype='bfloat16', backend='reference')\n"
        "print(model.generate(PROMPT, [PICTURE]).text)"
    )
    done = python("-c", program, tiny_folder("lavida"), env=os.environ | {"DRY_CUDA_SM": "75"})
    dtype, _, caption = done.stdout.partition("\n")
    assert dtype == "torch.float16" and describes_the_picture(caption), done.stderr


def test_attend_is_skipped_at_once_on_sm_75(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (7, 5))
    monkeypatch.setattr(
        triton_kernels(), "launch_attention", lambda *_: pytest.fail("it was tried")
    )
    monkeypatch.setattr(warm_up, "checked_kernels", warm_up.checked_kernels.__wrapped__)
    fast_paths = lown.load(FIRST_DEMO, "cuda", "float16").fast_paths
    assert "sm_80 or later, and this card is sm_75" in fast_paths["attend"]
    assert "sm_75" in fast_paths["cuda_graphs"] and fast_paths["swiglu"] == "in use"


@pytest.mark.parametrize("quantize", [None, pytest.param("w8a8", marks=pytest.mark.exhaustive)])
def test_no_request_waits_for_the_compiler(quantize):
    """In a new process, since this one has built every kernel already."""
    program = f"""
import lown, triton
from lown.demo import PICTURE
model = lown.load({str(FIRST_DEMO)!r}, quantize={quantize!r})
triton.knobs.runtime.jit_cache_hook = lambda fn, **_: print(fn.name)
model.generate("What?", [PICTURE], gen_length=2, accept="factor:1", cache="prefix", stop=[])
model.generate("What?", gen_length=70, steps=1, temperature=1.0)
model.generate("What?", gen_length=2, parallel="factor:1", top_k=50)
model.generate("What?", gen_length=1, temperature=1.0, top_p=0.9)
model.generate("What?", gen_length=1, one_of=["red", "blue"])
model.generate("What?", gen_length=1, confidence="entropy", policy="baseline", stop=[])
"""
    done = python("-c", program)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


def test_graphs_need_the_triton_backend():
    with pytest.raises(ValueError, match="cuda_graphs needs the backend 'triton'"):
        lown.load(FIRST_DEMO, "cuda", backend="reference", cuda_graphs=True)
    model = lown.load(FIRST_DEMO, "cuda", backend="reference")
    assert "the backend is reference" in model.fast_paths["cuda_graphs"]
    assert answer(model, replace(demo_request(), steps=4)).text
