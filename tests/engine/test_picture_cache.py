"""Several questions about one picture encode it once."""

import gc
import io
import os
import random
import threading
import weakref

import numpy as np
import pytest
import torch
from PIL import Image

import lown
from lown.demo import PROMPT
from lown.engine import scheduler
from lown.engine.picture_cache import MAX_PICTURES, PictureCache, picture_cache
from lown.engine.planning import make_plan
from lown.vision import sources
from lown.vision.encoder import EncodedVisual
from support.first_demo import FIRST_DEMO
from support.helpers import drain, scene


@pytest.fixture
def model():
    return lown.load(FIRST_DEMO, device="cpu")


@pytest.fixture
def encodings(model, monkeypatch):
    """One item for each time that the model encodes a picture."""
    calls, encode = [], model.parts.vision.encode

    def counted(*arguments):
        calls.append(1)
        return encode(*arguments)

    monkeypatch.setattr(model.parts.vision, "encode", counted)
    return calls


@pytest.fixture
def decodings(monkeypatch):
    """The thread of each reading of a picture's pixels."""
    threads, read_image = [], sources.read_image

    def counted(source):
        threads.append(threading.current_thread())
        return read_image(source)

    monkeypatch.setattr(sources, "read_image", counted)
    return threads


def ask(model, picture, **options):
    result = model.generate(PROMPT, [picture], steps=2, **options)
    result.cost.seconds = 0
    return result.to_dict()


def test_a_picture_is_known_by_its_source(model, encodings, decodings, tmp_path):
    path = tmp_path / "a.png"
    scene(0).save(path)
    for forms in ([path, path.read_bytes()], [scene(0), np.array(scene(0))]):
        encodings.clear()
        decodings.clear()
        requests = [lown.Request("red " * i, [form], steps=1) for i, form in enumerate(forms * 2)]
        model.generate_batch(requests)
        ask(model, forms[0])
        assert len(encodings) == len(decodings) == 1


def source_of(form, path, has_spot, is_tall, is_second):
    """Return a picture in one of its forms. `is_second` picks its other page, or turns it."""
    pixels = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    pixels[5, 4, 2] ^= 128 * has_spot
    image = Image.fromarray(pixels.reshape(8, 6, 3) if is_tall else pixels)
    if form == "memory":
        return image
    if form == "file":  # as `cp -p` leaves it: with the same size and the same time
        image.save(path, "BMP")
        os.utime(path, (1, 1))
        return path
    file = io.BytesIO()
    if form == "page":
        image.save(file, "TIFF", save_all=True, append_images=[image.rotate(180)])
        return sources.Page(file.getvalue(), 1 + is_second)
    exif = Image.Exif()
    exif[0x0112] = 3 if is_second else 1
    image.save(file, "PNG", exif=exif)
    return file.getvalue()


@pytest.mark.parametrize(
    ("family", "variants"),
    [
        ("llada-v", [{}, {"image_mode": "pad"}]),
        ("dream-vl", [{}, {"min_pixels": 6000}]),
        ("mmada", [{}, {"image_mode": "squash"}]),
    ],
)
def test_a_changed_picture_is_never_taken_from_the_cache(
    tiny, family, variants, tmp_path, monkeypatch
):
    def tiles_as_embeddings(visual, tiles, sensitivity):
        return EncodedVisual(torch.from_numpy(tiles), scores=None, flops=0)

    parts = tiny(family).parts
    monkeypatch.setattr(parts.vision, "encode", tiles_as_embeddings)
    cache, rng, num_hits = PictureCache(), random.Random(family), 0
    switches = [False] * 4
    for form in ["memory"] * 20 + ["file"] * 20 + ["page"] * 20 + ["turned"] * 20:
        switches[rng.randrange(4)] ^= True  # one change at a time
        source = source_of(form, tmp_path / "picture", *switches[:3])
        request = lown.Request([5, -200, 6], [source], **variants[switches[3]])
        (visual,) = make_plan(parts, request).visuals
        picture = cache.read(visual, is_scored=False)
        encoded = cache.encode(parts.vision, visual, picture, None)
        assert np.array_equal(encoded.embeddings, np.stack(visual.read_tiles()))
        num_hits += picture.tiles is None
    assert num_hits > 0


def test_frames_are_known_by_their_tiles(tiny):
    parts, cache = tiny("llada-v").parts, PictureCache()

    def key(*indices):
        request = lown.Request([5, -200, 6], video=[scene(index) for index in indices])
        return cache.read(make_plan(parts, request).visuals[0], is_scored=False).key

    assert key(0, 1) == key(0, 1) != key(1, 0)


def test_a_picture_that_is_dropped_while_its_request_waits_is_still_answered(model, decodings):
    expected = model.generate(PROMPT, [scene(0)], steps=2)
    engine = lown.Engine(model)
    plan = engine.plan(lown.Request(PROMPT, [scene(0)], steps=2))
    request_id = engine.add_plan(plan, plan.read_tiles())
    picture_cache(model.parts).clear()
    assert drain(engine)[request_id].tokens == expected.tokens
    assert len(decodings) == 1


def test_a_known_picture_repeats_its_notices(model):
    file = io.BytesIO()
    scene(0).save(file, "GIF", save_all=True, append_images=[scene(1)])
    for _ in range(2):
        with pytest.warns(UserWarning, match="its first frame"):
            ask(model, file.getvalue())


def test_live_requests_neither_hash_a_photograph_nor_wait_for_it(model, monkeypatch):
    threads, may_hash, pixel_digest = [], threading.Event(), sources.pixel_digest

    def held_digest(image):
        threads.append(threading.current_thread())
        may_hash.wait(60)
        return pixel_digest(image)

    engine = lown.Engine(model)
    engine.add(lown.Request(PROMPT, gen_length=8, stop=[], policy="baseline"))
    engine.step()
    monkeypatch.setattr(sources, "pixel_digest", held_digest)
    monkeypatch.setattr(scheduler, "wait", None)
    engine.add(lown.Request(PROMPT, [scene(0).resize((1200, 900))], steps=1))
    assert engine.step() and engine.stats.waiting == 1
    may_hash.set()
    assert all(isinstance(outcome, lown.Result) for outcome in drain(engine).values())
    assert len(threads) == 1 and threads[0] is not threading.current_thread()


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
    model = lown.load(FIRST_DEMO, "cpu", "bfloat16")
    ask(model, scene(0))
    assert picture_cache(model.parts) is not picture_cache(demo.parts)
    cache = weakref.ref(picture_cache(model.parts))
    del model
    gc.collect()
    assert cache() is None
