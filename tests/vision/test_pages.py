"""A PDF or a TIFF of several pages, as one request's image."""

import io
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import lown
from lown.demo import PROMPT
from lown.engine.planning import make_plan
from lown.errors import collect_notices
from lown.evaluation import Sample
from lown.evaluation.samples import media_problem
from lown.vision.pages import Page
from lown.vision.sampling import FrameSampling
from lown.vision.sources import hold_frames, hold_pages, hold_video_file
from support.documents import THUMBNAIL, pdf, tiff
from support.helpers import scene, steps_of

SCENES = [scene(index) for index in range(3)]
DOT = Image.new("L", (1, 1))


def read_pages(source):
    pages = hold_pages(source).pages
    images = [page.read() for page in pages]
    assert [page.size for page in pages] == [image.size for image in images]
    return images


def pixels(images):
    return [(image.size, image.convert("RGB").tobytes()) for image in images]


def test_seeded_tiffs_give_their_pages_upright_and_nothing_else(tmp_path):
    rng = random.Random(0)
    no_pages = [(DOT, THUMBNAIL), (DOT, {254: 3}), (DOT, {255: 2}), (DOT.convert("1"), {254: 4})]
    for _ in range(40):
        stored, expected = [], []
        for _ in range(rng.randint(1, 4)):
            page = rng.choice(SCENES).resize((rng.randint(1, 40), rng.randint(1, 40)))
            page = page.convert(rng.choice(["RGB", "L", "1", "P"]))
            sideways = (page.transpose(Image.Transpose.ROTATE_90), {274: 6})
            stored += rng.sample(no_pages, rng.randint(0, 2))
            stored.append(rng.choice([page, (page, {254: 2}), sideways]))
            expected.append(page)
        path = tmp_path / "a.tif"
        path.write_bytes(tiff(*stored, *rng.sample(no_pages, rng.randint(0, 2))))
        assert pixels(read_pages(rng.choice([path, path.read_bytes()]))) == pixels(expected)
        video = hold_video_file(path, FrameSampling(9, fps=1))
        assert pixels(video.read(lambda frame: frame)) == pixels(expected)


@pytest.mark.parametrize("write", [tiff, pdf])
def test_a_page_is_held_alone(write):
    content = write(SCENES[0], DOT)
    assert [read_pages(Page(content, number))[0].width for number in (1, 2)] == [128, 1]
    with pytest.raises(ValueError, match="no longer has this page"):
        hold_pages(Page(content, 3))


def test_a_thumbnail_alone_is_the_picture():
    assert pixels(read_pages(tiff((SCENES[0], THUMBNAIL)))) == pixels(SCENES[:1])


@pytest.mark.parametrize("kind", ["MPO", "GIF", "PNG", "WEBP"])
def test_other_files_of_several_images_have_no_pages(kind):
    SCENES[0].save(file := io.BytesIO(), kind, save_all=True, append_images=SCENES[1:2])
    with collect_notices() as notices:
        assert pixels(read_pages(file)) == pixels([Image.open(file)])
    assert ("first frame" in "".join(notices)) == (kind != "MPO")


def test_a_pdfs_pages_are_drawn_in_order_on_any_thread():
    content = pdf(*SCENES)
    with ThreadPoolExecutor(4) as threads:
        for pages in threads.map(read_pages, [content] * 16):
            for page, expected in zip(pages, SCENES, strict=True):
                assert np.abs(np.asarray(page, int) - np.asarray(expected)).mean() < 2


def test_seeded_pdf_pages_are_turned_and_bounded():
    rng = random.Random(0)
    for _ in range(12):
        size = (rng.randint(1, 9), rng.randint(60, 300))
        content = pdf(Image.new("RGB", size), dpi=rng.uniform(1, 300))
        (upright,) = read_pages(content)
        (turned,) = read_pages(content.replace(b"/Contents", b"/Rotate 90 /Contents"))
        assert upright.size == turned.size[::-1] and upright.width < upright.height <= 4096


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_files_that_cannot_be_read_are_named(tmp_path, monkeypatch):
    lock = b"/Encrypt<</Filter/Standard/V 1/R 2/P -1/O(%s)/U(%s)>>" % (b"o" * 32, b"u" * 32)
    whole = tiff(*SCENES)
    cases = [
        (pdf(*SCENES)[:900], "cut or damaged"),
        (re.sub(rb"trailer\s*<<", b"trailer<<" + lock, pdf(*SCENES)), "password"),
        (whole[: len(whole) // 2], "cut or damaged"),
    ]
    for content, cause in cases:
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises((ValueError, OSError), match=f"bad: .*{cause}"):
            hold_pages(tmp_path / "bad")
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    with pytest.raises(ValueError, match="`pdf` extra"):
        hold_pages(pdf(DOT))


def test_a_sample_is_checked_to_its_last_page():
    cut = tiff(*SCENES)[:-1000]
    assert "#page=3: cannot be read" in media_problem(Sample(0, lown.Request(PROMPT, [cut])))


def test_an_image_is_all_its_pages(demo):
    expected = demo.generate(PROMPT, SCENES, steps=2)
    assert steps_of(demo.generate(PROMPT, tiff(*SCENES), steps=2)) == steps_of(expected)
    assert hold_frames([tiff(*SCENES), DOT]).frames == 4


def test_a_messages_part_places_all_its_pages(demo):
    def prompt_ids(first, second):
        parts = [[{"type": "image", "image": each} for each in group] for group in (first, second)]
        messages = [{"role": "user", "content": [*parts[0], "and", *parts[1], PROMPT]}]
        return make_plan(demo.parts, lown.Request(messages)).prompt_ids.tolist()

    assert prompt_ids([pdf(DOT, DOT)], [tiff(*SCENES)]) == prompt_ids([DOT, DOT], SCENES)


def test_token_ids_need_a_placeholder_for_each_page(demo):
    assert len(make_plan(demo.parts, lown.Request([5, -200, -200], tiff(DOT, DOT))).visuals) == 2
    with pytest.raises(ValueError, match=r"1 placeholders for 2 .*each page"):
        make_plan(demo.parts, lown.Request([5, -200], tiff(DOT, DOT)))


@pytest.mark.parametrize("counts", [[4], [2, 2]])
def test_pages_count_towards_the_limit_on_images(demo, monkeypatch, counts):
    for module in ("lown.vision.sources", "lown.engine.media"):
        monkeypatch.setattr(f"{module}.MAX_FRAMES", 3)
    with pytest.raises(ValueError, match="each page of a file is one"):
        demo.generate(PROMPT, [tiff(*[DOT] * count) for count in counts])


@pytest.mark.parametrize(
    ("dtype", "peaks", "expected"),
    [
        (np.uint16, [4095, 4096], [64, 64]),
        (np.uint16, [255, 4095, 0], [16, 255, 0]),
        (np.uint16, [257, 1023], [64, 255]),
        (np.int32, [255, 65535], [1, 255]),
        (np.float32, [1, 200], [1, 200]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*no 16-bit value")
def test_a_deep_stack_has_one_scale(tmp_path, dtype, peaks, expected):
    frames = np.array(peaks, dtype).reshape(-1, 1, 1, 1)
    path = tmp_path / "stack.tif"
    path.write_bytes(tiff(*(Image.fromarray(frame[..., 0]) for frame in frames)))
    readings = [
        read_pages(path),
        read_pages(path.read_bytes()),
        [read_pages(Page(path, number + 1))[0] for number in range(len(peaks))],
        hold_video_file(path, FrameSampling(9, fps=1)).read(lambda frame: frame),
    ]
    if dtype is np.uint16:
        readings.append(hold_frames(frames).read(lambda frame: frame))
    for images in readings:
        assert [image.getpixel((0, 0))[0] for image in images] == expected
