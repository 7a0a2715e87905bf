"""Several questions about one picture encode it once."""

import gc
import weakref

import numpy as np
import pytest

import lown
from lown.demo import PROMPT
from lown.engine.picture_cache import MAX_PICTURES, picture_cache
from support.helpers import scene


@pytest.fixture
def model():
    return lown.load("demo", device="cpu")


@pytest.fixture
def encodings(model, monkeypatch):
    """One item for each time that the model encodes a picture."""
    calls, encode = [], model.parts.vision.encode

    def counted(*arguments):
        calls.append(1)
        return encode(*arguments)

    monkeypatch.setattr(model.parts.vision, "encode", counted)
    return calls


def ask(model, picture, **options):
    result = model.generate(PROMPT, [picture], steps=2, **options)
    result.cost.seconds = 0
    return result.to_dict()


def test_a_picture_is_known_by_its_content(model, encodings, tmp_path):
    path = tmp_path / "a.png"
    scene(0).save(path)
    forms = [path, path.read_bytes(), scene(0), np.array(scene(0))]
    requests = [lown.Request(f"{'red ' * i}?", [form], steps=1) for i, form in enumerate(forms)]
    model.generate_batch(requests)
    first = ask(model, path)
    assert len(encodings) == 1

    scene(1).save(path)
    assert ask(model, path) != first
    one_pixel_off = scene(0)
    one_pixel_off.putpixel((127, 127), (1, 2, 3))
    ask(model, one_pixel_off)
    assert len(encodings) == 3


def test_the_cache_changes_no_answer_and_no_cost(model, encodings):
    options = [{}, {"prune": "zoo:0.5"}, {"prune": "redvtp:0.5"}, {"image_mode": "anyres"}]
    cached = [ask(model, scene(0), **each) for each in options * 2]
    assert len(encodings) <= 3
    encodings.clear()
    picture_cache(model.parts).capacity_bytes = 0
    assert cached == [ask(model, scene(0), **each) for each in options] * 2
    assert len(encodings) == len(options)


def test_the_picture_used_longest_ago_goes_first(model, encodings):
    cache = picture_cache(model.parts)
    ask(model, scene(0))
    cache.capacity_bytes = 2 * cache.size_bytes
    for index in (1, 0, 2, 0):
        ask(model, scene(index))
    assert len(encodings) == 3 and cache.size_bytes == cache.capacity_bytes
    ask(model, scene(1))
    assert len(encodings) == 4


def test_small_pictures_are_bounded_too(model):
    cache = picture_cache(model.parts)
    ask(model, scene(0))
    one = cache.size_bytes
    model.generate_batch([lown.Request("?", [scene(i)], gen_length=1) for i in range(20)])
    assert cache.size_bytes == MAX_PICTURES * one


def test_each_model_has_its_own_and_frees_it(demo):
    model = lown.load("demo", "cpu", "bfloat16")
    ask(model, scene(0))
    assert picture_cache(model.parts) is not picture_cache(demo.parts)
    cache = weakref.ref(picture_cache(model.parts))
    del model
    gc.collect()
    assert cache() is None
