"""Dream-VL, beyond its conformance cases."""

import itertools
import json
import shutil
import sys

import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lown
from lown.engine.planning import make_plan
from lown.models.dream_vl import END_OF_TEXT, END_OF_TURN, RELEASED_IDS
from support import cases
from support.byte_tokenizer import write_bare_vocabulary
from support.helpers import answer, scene, steps_of

CASE = cases.named("dream-vl", "a_token_a_step")
PROMPT = CASE["input_ids"]


@pytest.fixture
def model(tiny):
    return tiny("dream-vl")


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder("dream-vl"), tmp_path / "model")


def visual_tokens(model, size, **options):
    request = lown.Request(PROMPT, [Image.new("RGB", size)], **options)
    return make_plan(model.parts, request).visual_tokens


def test_its_own_sampler_is_the_default(model):
    case = cases.named("dream-vl", "uneven")
    unset = cases.request("dream-vl", case, schedule=None, top_k=None, confidence=None, stop=None)
    result = answer(model, unset)
    cases.check_lown(result, case["expected"]["lown"])
    stated = answer(model, cases.request("dream-vl", case))
    assert [s.confidences for s in result.trace] == [s.confidences for s in stated.trace]


def test_pixel_limits_come_from_the_file_or_the_request(model, folder):
    assert visual_tokens(model, (640, 480)) == 12 * 16
    assert visual_tokens(model, (640, 480), max_pixels=3211264) == 391
    assert visual_tokens(model, (1, 1), min_pixels=200704, max_pixels=12845056) == 256
    assert visual_tokens(model, (28, 28), max_pixels=784) == 1
    assert visual_tokens(model, (3584, 3584), max_pixels=12845056) == 16384
    (folder / "preprocessor_config.json").unlink()
    assert visual_tokens(lown.load(folder, "cpu"), (4000, 3000)) == 4015


def test_the_tower_computes_what_its_own_forward_does(model):
    vision = model.parts.vision
    pixels = vision.normalise(scene(0).resize((84, 140)))
    whole = type(vision.visual)(vision.visual.config).eval()
    whole.load_state_dict(vision.visual.state_dict())
    expected = whole(vision.patches(pixels), torch.tensor([[1, 10, 6]]))
    expected = getattr(expected, "pooler_output", expected)
    torch.testing.assert_close(vision.tower(pixels), expected, atol=1e-5, rtol=1e-5)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        sizes = [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return result


def test_a_page_builds_no_dense_attention_map(model):
    vision, patches = model.parts.vision, 4 * 1024
    pixels = vision.normalise(Image.new("RGB", (896, 896)))
    with LargestTensor() as largest:
        assert len(vision.tower(pixels)) == 1024
    assert largest.elements == patches * 1176 < patches**2 / 3


def cached_requests(**options):
    mixes = itertools.product(["prefix", "dual"], ["lown", "baseline"])
    return [
        cases.request(
            "dream-vl",
            CASE,
            **{"cache": cache, "policy": policy, "images": [scene(index)]} | options,
            gen_length=8,
            block_length=4,
            steps=8,
        )
        for index, (cache, policy) in enumerate(mixes)
    ]


def test_cached_and_batched_it_gives_its_solo_tokens(model):
    results = model.generate_batch(cached_requests())
    assert [*map(steps_of, results)] == [steps_of(answer(model, r)) for r in cached_requests()]
    assert all(any(step.cached for step in result.trace) for result in results)


def test_refreshed_at_every_step_it_gives_the_uncached_tokens(model):
    refreshed = model.generate_batch(cached_requests(refresh_interval=1))
    uncached = model.generate_batch(cached_requests(cache=None))
    assert [*map(steps_of, refreshed)] == [*map(steps_of, uncached)]


def test_parallel_takes_fewer_steps_and_accept_writes_fewer_unsure_tokens(model):
    usual_steps = len(CASE["expected"]["lown"]["trace"])
    parallel = answer(model, cases.request("dream-vl", CASE, parallel="threshold:0.3"))
    careful = answer(model, cases.request("dream-vl", CASE, accept="threshold:0.99"))
    assert len(parallel.trace) < usual_steps < len(careful.trace)
    assert model.mask_id not in parallel.tokens + careful.tokens


@pytest.mark.parametrize("method", ["zoo", "redvtp"])
def test_pruning(model, method):
    cost = answer(model, cases.request("dream-vl", CASE, prune=f"{method}:0.5", steps=3)).cost
    assert cost.kept_visual_tokens == cost.visual_tokens // 2 > 0


@pytest.mark.parametrize("end", [END_OF_TURN, END_OF_TEXT])
def test_the_text_ends_at_either_end_token(folder, end):
    model = lown.load(write_bare_vocabulary(folder), "cpu")
    draft = [*model.tokenizer.encode("Hi"), RELEASED_IDS[end], *model.tokenizer.encode("x")]
    result = model.generate("What?", [scene(0)], gen_length=6, draft=draft)
    assert (result.text, result.finish_reason, len(result.tokens)) == ("Hi", "stop", 6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"video": [scene(0)], "images": None}, "video"),
        ({"image_mode": "pad"}, "image_mode 'pad' does not apply.*max_pixels"),
        ({"min_pixels": 200704}, r"min_pixels \(200704\) must be at most max_pixels \(156800\)"),
        ({"images": [Image.new("RGB", (10000, 40))]}, "10000x40.*aspect ratio of 200"),
        ({"images": [Image.new("RGB", (10000, 10))]}, "raise max_pixels"),
        ({"prompt": [5, -200]}, "must not end in an image's placeholder"),
        ({"prompt": [5, 151652, -200, 151653, 5]}, r"vision_start\|> \(151652\)"),
    ],
)
def test_what_cannot_apply_is_refused_by_name(model, changes, message):
    with pytest.raises(ValueError, match=message):
        model.generate(**vars(cases.request("dream-vl", CASE)) | changes)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config", {"projector_hidden_act": "silu"}, "projector_hidden_act is 'silu'"),
        ("config", {"use_sliding_window": True}, "use_sliding_window is True"),
        ("config", {"vision_config": {"hidden_act": "gelu"}}, "vision_config: hidden_act"),
        ("config", {"vision_config": {"depth": 9000}}, r"visual\.blocks\.8999"),
        ("config", {"vision_config": {"num_heads": 3}}, "3 heads do not fit"),
        ("config", {"model_type": "llava_dream"}, "LaViDa-Dream"),
        ("preprocessor_config", {"merge_size": 4}, "preprocessor_config.json: merge_size is 4"),
        ("preprocessor_config", {"max_pixels": 100}, "max_pixels must be at least 3136"),
        ("preprocessor_config", {"image_std": [1, 0, 1]}, "image_std must be a number"),
    ],
)
def test_a_config_that_asks_for_other_arithmetic_is_refused(folder, file, changes, message):
    path = folder / f"{file}.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(ValueError, match=message):
        lown.load(folder, "cpu")


def test_an_old_transformers_is_named(tiny_folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers.models.qwen2_vl", None)
    with pytest.raises(ValueError, match=r"needs transformers 4\.45"):
        lown.load(tiny_folder("dream-vl"), "cpu")


def test_other_families_refuse_its_options(demo):
    with pytest.raises(ValueError, match="max_pixels do not apply"):
        demo.generate("What?", [scene(0)], max_pixels=3136)
