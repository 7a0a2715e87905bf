"""The tuning of long attention. A scripted clock says which candidate is the fastest."""

import json
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import lown
from lown.cli import info
from lown.layers.attention import CudnnAttention, SpanAttention, TunedAttention
from lown.layers.batch import whole_sequences
from lown_kernels import attend_batch, tune_attention
from lown_kernels.backends import triton_kernels
from lown_kernels.reference import attention as reference
from support.first_demo import FIRST_DEMO
from support.helpers import answer, demo_request

pytestmark = pytest.mark.gpu
tuner = pytest.importorskip("lown_kernels.gpu.tuner")
tuning = pytest.importorskip("lown_kernels.gpu.attention_tuning")
KERNELS = ["flash", "attend", "cudnn"]
CUDA = torch.device("cuda", 0)


class Card:
    """Takes 1 ms with its favourite, and 2 with the others. It counts the calls of each."""

    favourite = "flash"
    planning_ms = 0.01
    timings = 0

    def __init__(self):
        self.calls = Counter()

    def milliseconds(self, run):
        self.timings += 1
        return 1.0 if run.func is tuning._KERNELS[self.favourite] else 2.0

    def cudnn(self, q, k, v, *_):
        """Stands in for cuDNN, which the dry run and older cards lack."""
        self.calls["cudnn"] += 1
        k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
        return (scaled_dot_product_attention(q, k, v),)


@pytest.fixture
def untuned(monkeypatch, tmp_path):
    monkeypatch.setenv("LOWN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuner, "_timings", {})
    monkeypatch.setattr(tuning, "_MIN_WIDTH_TO_TIME", 1)


@pytest.fixture
def card(monkeypatch, untuned):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("attend needs sm_80")
    card = Card()

    def attend(*inputs):
        card.calls["attend"] += 1
        return tuning.launch_batch_attention(*inputs)

    def packed_attend(*inputs):
        card.calls["packed attend"] += 1
        return launch_attention(*inputs)

    launch_attention = triton_kernels().launch_attention
    monkeypatch.setattr(triton_kernels(), "launch_attention", packed_attend)
    monkeypatch.setattr(tuner, "_device_ms", card.milliseconds)
    monkeypatch.setattr(tuner, "_host_ms", lambda _: card.planning_ms)
    monkeypatch.setattr("lown_kernels.gpu.launch_batch_attention", attend)
    monkeypatch.setattr(reference, "can_use_cudnn_attention", lambda _: True)
    monkeypatch.setattr(torch, "_scaled_dot_product_cudnn_attention", card.cudnn)
    # One short sequence, since the dry run interprets every check.
    monkeypatch.setattr(TunedAttention.__init__, "__defaults__", ([(1, 67)],))
    return card


def choice(calls=1):
    return tune_attention([(1, 67)], 4, 2, 16, "cuda", calls=calls)[67]


@pytest.mark.parametrize("kernel", KERNELS)
def test_each_candidate_can_be_chosen_and_is_timed_once(card, kernel):
    card.favourite = kernel
    generator_state = torch.cuda.get_rng_state()
    first = choice()
    assert first.name == kernel and first.speedup == pytest.approx(2, rel=0.02)
    assert torch.equal(torch.cuda.get_rng_state(), generator_state)
    tuner._timings.clear()
    assert choice() == first and card.timings == 3


def test_cudnn_is_chosen_only_if_its_calls_repay_its_plan(card):
    card.favourite, card.planning_ms = "cudnn", 50.0
    assert choice(calls=25) == ("flash", "attend", 1.0)
    assert choice(calls=200) == ("cudnn", "flash", 1.6)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("fault", ["failed", "did not match"])
def test_a_candidate_that_goes_wrong_is_never_chosen(card, monkeypatch, kernel, fault):
    def bad(queries, keys, values):
        if fault == "failed":
            raise RuntimeError("no execution plan")
        values = values.clone()
        values[:, -1] = 0  # as if the end of the last tile were lost
        return reference.flash_attention(queries, keys, values)

    card.favourite = kernel
    monkeypatch.setitem(tuning._KERNELS, kernel, bad)
    with pytest.warns(UserWarning, match=f"without some kernels for attention: {kernel} {fault}"):
        assert kernel not in choice()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.filterwarnings("error:lown is running")
def test_the_cards_own_kernels_and_clock(untuned, dtype):
    for shape, heads in (((2, 67), (2, 2, 72)), ((1, 131), (4, 2, 128))):
        (chosen,) = tune_attention([shape], *heads, "cuda", dtype).values()
        assert chosen.name in KERNELS


def test_float32_and_a_capture_are_not_tuned(card):
    assert tune_attention([(1, 67)], 4, 2, 16, "cuda", torch.float32) == {}
    heads = torch.ones(1, 67, 4, 16, dtype=torch.float16, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        attend_batch(heads, heads, heads)
        with pytest.raises(RuntimeError, match="cannot be tuned during a CUDA graph's capture"):
            choice()
    assert card.timings == 0


def test_a_length_takes_the_choice_of_the_size_below_it(card, monkeypatch):
    def milliseconds(run):
        card.favourite = "cudnn" if run.args[0].shape[1] == 67 else "attend"
        return card.milliseconds(run)

    monkeypatch.setattr(tuner, "_device_ms", milliseconds)
    attention = TunedAttention(2, 4, 2, 16, [(1, 33), (1, 67)])
    assert attention.kernel(67) == "flash"
    attention.tune(CUDA, torch.float16)
    assert [*map(attention.kernel, (5, 66, 67, 9999))] == ["attend", "attend", "cudnn", "cudnn"]


def test_cudnn_takes_each_whole_span_but_not_the_logit_rows(card):
    batch = whole_sequences([9, 20], np.arange(29), np.array([3, 11, 12]))
    random = partial(torch.randn, dtype=torch.float16, device="cuda")
    keys, values = random(2, 29, 2, 16)
    for queries, only_logit_rows in ((random(29, 4, 16), False), (random(3, 4, 16), True)):
        arguments = (queries, keys, values, only_logit_rows)
        attended, expected = CudnnAttention(batch)(*arguments), SpanAttention(batch)(*arguments)
        torch.testing.assert_close(attended, expected, atol=4e-3, rtol=4e-3)
        assert card.calls["cudnn"] == 2


@pytest.mark.parametrize("kernel", KERNELS)
def test_loading_tunes_the_tower_which_then_runs_the_choice(card, demo, kernel):
    card.favourite = kernel
    vision = lown.load(FIRST_DEMO, "cuda", "float16").parts.vision
    timings = card.timings
    card.calls.clear()
    pixels = torch.randn(2, 3, 128, 128, generator=torch.Generator().manual_seed(0))
    features, expected = vision.tower(pixels.cuda()).cpu(), demo.parts.vision.tower(pixels)
    assert (features - expected).norm() < 0.01 * expected.norm()
    assert card.calls == ({} if kernel == "flash" else {kernel: vision.config.num_layers})
    assert card.timings == timings


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_long_forward_runs_the_choice(card, demo, kernel):
    card.favourite = kernel
    model = lown.load(FIRST_DEMO, "cuda", "float16")
    model.parts.vision.attention.choices[1].clear()  # so that only the language model is counted
    request = demo_request(gen_length=2, steps=1, policy="baseline", stop=[])
    card.calls.clear()
    assert answer(model, request).tokens == answer(demo, request).tokens
    layers = model.parts.transformer.config.num_layers
    assert card.calls["cudnn"] == (layers - 1 if kernel == "cudnn" else 0)
    assert card.calls["packed attend"] == (layers if kernel == "attend" else 0)


def test_a_forward_that_fills_a_cache_does_not_repay_a_plan(card, demo):
    card.favourite = "cudnn"
    card.planning_ms = 2.0 * demo.parts.transformer.config.num_layers
    model = lown.load(FIRST_DEMO, "cuda", "float16")
    model.parts.vision.attention.choices[1].clear()
    for cache, uses_cudnn in (("prefix", False), (None, True)):
        card.calls.clear()
        answer(model, demo_request(gen_length=2, steps=1, policy="baseline", cache=cache))
        assert ("cudnn" in card.calls) == uses_cudnn


def test_the_reference_backend_is_not_tuned(card):
    lown.load(FIRST_DEMO, "cuda", "float16", "reference")
    assert card.timings == 0


def test_info_shows_each_choice_and_its_margin(card, cli, demo, monkeypatch):
    card.favourite, card.planning_ms = "cudnn", 96.0
    monkeypatch.setattr(info, "_LLADA_V_SIZES", demo.parts.transformer.config.layer_sizes)
    monkeypatch.setattr(info, "RELEASED_TOWER", demo.parts.vision.config)
    lines = "chosen for attention, with no cache:\n  67 rows: cudnn, 1.60 times the speed of flash"
    assert lines in cli("info")[1]
    tuned = json.loads(cli("info", "--json")[1])["tuned"]
    assert tuned["attention, to fill a cache"]["67"]["name"] == "flash"
    assert len(tuned["attention, in the tower"]) == 2
