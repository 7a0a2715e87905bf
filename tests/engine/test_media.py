"""Pictures in chat messages, as OpenAI's and transformers' programs write them."""

import base64
import io
from pathlib import Path

import numpy as np
import pytest

import lown
from lown.demo import PROMPT
from lown.engine.media import lift_media, media_paths
from lown.evaluation import Sample, compare
from lown.evaluation.samples import media_problem
from lown.files.contents import media_digest
from support.helpers import scene, steps_of


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def text_of(path):
    return base64.b64encode(path.read_bytes()).decode()


def uri(path):
    return f"data:image/png;base64,{text_of(path)}"


@pytest.fixture
def path(tmp_path):
    scene(0).save(tmp_path / "my picture.png")
    return tmp_path / "my picture.png"


PARTS = {
    "OpenAI": lambda p: {"type": "image_url", "image_url": {"url": uri(p), "detail": "auto"}},
    "OpenAI, a bare string": lambda p: {"type": "image_url", "image_url": uri(p)},
    "no subtype": lambda p: {"type": "image", "url": f"data:image;base64,{text_of(p)}"},
    "OpenAI's responses": lambda p: {"type": "input_image", "image_url": uri(p), "detail": "high"},
    "a PIL image": lambda p: {"type": "image", "image": scene(0)},
    "an array": lambda p: {"type": "image", "image": np.array(scene(0))},
    "an open file": lambda p: {"type": "image", "image": io.BytesIO(p.read_bytes())},
    "a path": lambda p: {"type": "image", "path": p},
    "a path in a cell": lambda p: {"type": "image", "image": {"bytes": None, "path": p}},
    "base64": lambda p: {"type": "image", "base64": text_of(p)},
    "a dataset": lambda p: {"type": "image", "text": None, "image": {"bytes": p.read_bytes()}},
}


@pytest.mark.parametrize("kind", PARTS)
def test_a_part_gives_the_answer_of_its_picture(demo, path, kind):
    messages = user(PARTS[kind](path), {"type": "text", "text": PROMPT, "image": None})
    expected = demo.generate(PROMPT, [path], steps=2)
    assert steps_of(demo.generate(messages, steps=2)) == steps_of(expected)
    assert len(messages[0]["content"][0]) > 1  # the caller's messages still hold it


def test_parts_keep_their_order_across_messages():
    messages = [
        *user("Is ", {"type": "image", "path": "a.png"}),
        {"role": "assistant", "content": "No."},
        *user({"type": "input_text", "text": "And"}, {"type": "image_url", "image_url": "b.png"}),
    ]
    request = lift_media(lown.Request(messages))
    assert request.images == media_paths(request) == ["a.png", "b.png"]
    assert request.prompt[2]["content"] == [{"type": "text", "text": "And"}, {"type": "image"}]


def test_a_video_part(demo):
    frames = [scene(0), scene(1)]
    in_message = demo.generate(user({"type": "video", "video": frames}, PROMPT), steps=1)
    assert steps_of(in_message) == steps_of(demo.generate(PROMPT, video=frames, steps=1))


@pytest.mark.parametrize(
    ("parts", "images", "message"),
    [
        ([{"type": "image", "path": Path("a.png")}], ["b.png"], "not some in each"),
        ([{"type": "image", "path": Path("a.png")}, {"type": "image"}], None, "not some in each"),
        ([{"type": "image", "path": "a.png", "max_pixels": 9}], None, "max_pixels"),
        ([{"type": "image_url", "image_url": {"url": "a.png", "detail": "lo"}}], None, "detail"),
        ([{"type": "image", "url": "https://example.invalid/a.png"}], None, "not fetched"),
        ([{"type": "video", "path": Path("a.mp4")}] * 2, None, "one video"),
        ([{"type": "video", "url": "data:video/mp4;base64,AAAA"}], None, "only an image"),
    ],
)
def test_what_cannot_be_honoured_is_refused(demo, parts, images, message):
    with pytest.raises((ValueError, OSError), match=message):
        demo.generate(user(*parts, PROMPT), images)


NAMING_PARTS = {
    "a path": lambda p: {"type": "image", "path": str(p)},
    "a file URL": lambda p: {"type": "image_url", "image_url": {"url": p.as_uri()}},
    "a cell": lambda p: {"type": "image", "image": {"bytes": None, "path": str(p)}},
    "a video": lambda p: {"type": "video_url", "video_url": str(p)},
    "frames": lambda p: {"type": "video", "video": [uri(p), str(p)]},
    "frames in cells": lambda p: {"type": "video", "video": [{"path": str(p)}]},
}
ENTRY_POINTS = {
    "generate": lambda model, request: model.generate(request.prompt),
    "prepare": lambda model, request: model.prepare(request.prompt),
    "Engine": lambda model, request: lown.Engine(model).add(request),
    "compare": lambda model, request: compare(model, [Sample(0, request)]),
    "media_problem": lambda model, request: media_problem(Sample(0, request)),
    "media_digest": lambda model, request: media_digest(request),
}


@pytest.mark.parametrize("kind", NAMING_PARTS)
@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_a_string_in_a_message_never_opens_a_file(demo, path, monkeypatch, kind, entry_point):
    request = lown.Request(user(NAMING_PARTS[kind](path), PROMPT))
    opened, real_open = [], Path.open
    monkeypatch.setattr(
        Path, "open", lambda file, *a, **k: opened.append(file) or real_open(file, *a, **k)
    )
    with pytest.raises(ValueError, match=r"content\[0\].*pathlib\.Path.*`(images|video)=`"):
        ENTRY_POINTS[entry_point](demo, request)
    assert path not in opened


@pytest.mark.parametrize("kind", NAMING_PARTS)
def test_a_request_files_message_may_name_a_file(path, kind):
    request = lown.Request(user(NAMING_PARTS[kind](path), PROMPT))
    assert media_paths(lift_media(request)) == [str(path)]


def test_a_buffer_of_bytes_may_be_reused(demo, path):
    engine, buffer = lown.Engine(demo), io.BytesIO(path.read_bytes())
    engine.add(lown.Request(PROMPT, [buffer], steps=1))
    buffer.truncate(0)
    (event,) = engine.step()
    assert event.result.tokens == demo.generate(PROMPT, [path], steps=1).tokens


def test_the_digest_follows_the_content_and_not_its_form(path):
    def digest(*images):
        return media_digest(lown.Request(PROMPT, images))

    in_message = media_digest(lown.Request(user(PARTS["OpenAI"](path))))
    assert digest(path) == digest(path.read_bytes()) == digest({"path": path}) == in_message
    assert digest(scene(0)) == digest(np.array(scene(0))) != digest(scene(1))
    assert digest(scene(0), scene(1)) != digest(scene(1), scene(0))
    assert digest() is None
