"""An answer is about the picture as it was when its request was handed over."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

import lown
from lown.demo import PROMPT
from support.helpers import answer, demo_request, scene

COUNT = 4


@pytest.fixture(scope="module")
def captions(demo):
    texts = [answer(demo, demo_request(index)).text for index in range(COUNT)]
    assert len(set(texts)) == COUNT
    return texts


def tiff_pages(folder):
    pages = [scene(index) for index in range(COUNT)]
    pages[0].save(folder / "a.tiff", save_all=True, append_images=pages[1:])
    with Image.open(folder / "a.tiff") as tiff:
        yield from ImageSequence.Iterator(tiff)


def reused_array(_):
    buffer = np.array(scene(0).convert("RGBA"))  # a mode whose memory Pillow shares
    for index in range(COUNT):
        buffer[:] = scene(index).convert("RGBA")
        yield buffer


def reused_tensor(folder):
    return map(torch.from_numpy, reused_array(folder))


def reused_canvas(_):
    canvas = scene(0)
    for index in range(COUNT):
        canvas.paste(scene(index))
        yield canvas


@pytest.mark.parametrize("pictures", [tiff_pages, reused_array, reused_tensor, reused_canvas])
def test_a_picture_in_memory_may_be_reused(demo, captions, tmp_path, pictures):
    requests = (lown.Request(PROMPT, [picture]) for picture in pictures(tmp_path))
    assert [result.text for result in demo.generate_batch(requests, 2)] == captions


def test_a_frame_may_be_reused(demo, tmp_path):
    requests = (lown.Request(PROMPT, video=[frame], steps=2) for frame in reused_array(tmp_path))
    expected = [demo.generate(PROMPT, video=[scene(i)], steps=2).tokens for i in range(COUNT)]
    assert [result.tokens for result in demo.generate_batch(requests, 2)] == expected


@pytest.mark.parametrize("age", [0, 100], ids=["by content", "by timestamp"])
def test_a_rewritten_file_gives_its_answer_or_an_error(demo, captions, tmp_path, monkeypatch, age):
    path, now = tmp_path / "frame.bmp", time.time  # every picture has the same size in this format
    monkeypatch.setattr(time, "time", lambda: now() + age)

    def requests():
        for index in range(COUNT):
            time.sleep(0.05 if age else 0)
            scene(index).save(path)
            yield lown.Request(PROMPT, [path])

    outcomes = dict(demo.generate_stream(requests(), 2))
    assert outcomes[COUNT - 1].text == captions[-1]
    for index, outcome in outcomes.items():
        if isinstance(outcome, Exception):
            assert "frame.bmp: the file changed" in str(outcome)
        else:
            assert outcome.text == captions[index]
    assert any(isinstance(outcome, Exception) for outcome in outcomes.values())


def test_an_image_with_no_pixels_fails_alone(demo, captions, tmp_path):
    scene(0).save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as left_its_block:
        pass
    closed = scene(0)
    closed.close()
    meta, sparse = torch.zeros(3, 8, 8, device="meta"), torch.zeros(3, 8, 8).to_sparse()
    pictures = [left_its_block, closed, meta, sparse, scene(0)]
    outcomes = dict(demo.generate_stream([lown.Request(PROMPT, [p]) for p in pictures]))
    assert [type(outcomes[index]) for index in range(4)] == [ValueError] * 4
    assert "a.png: it was closed" in str(outcomes[0]) and outcomes[4].text == captions[0]


def test_threads_share_a_lazily_opened_image(demo, tmp_path):
    scene(0).resize((900, 900)).save(tmp_path / "a.png")
    expected = demo.generate(PROMPT, [tmp_path / "a.png"], steps=1).tokens
    for _ in range(10):
        with Image.open(tmp_path / "a.png") as image, ThreadPoolExecutor(4) as pool:
            calls = [pool.submit(demo.generate, PROMPT, [image], steps=1) for _ in range(4)]
            assert [call.result().tokens for call in calls] == [expected] * 4
