"""From a folder of pictures to captions."""

import pytest

from lown.demo import PROMPT
from lown.files.folders import list_media
from tests.files.helpers import read_csv
from tests.helpers import answer, demo_request, read_jsonl, scene

NAMES = ["a.png", "b.v2.PNG", "trip [1]/c.bmp", "trip [1]/deep/猫 d.png"]


@pytest.fixture
def photos(tmp_path):
    folder = tmp_path / "photos"
    for index, name in enumerate([*NAMES, ".thumbnails/a.png", "._a.png"]):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        scene(index).save(folder / name)
    for name in ("notes.md", "README", "Thumbs.db"):
        (folder / name).write_text("no picture")
    return folder


@pytest.fixture(scope="module")
def captions(demo):
    texts = [answer(demo, demo_request(index, steps=8)).text for index in range(len(NAMES))]
    assert len(set(texts)) == len(NAMES)
    return dict(zip(NAMES, texts, strict=True))


@pytest.fixture
def output(tmp_path):
    return tmp_path / "captions.jsonl"


@pytest.fixture
def caption(cli, photos, output):
    def run(*extra, prompt=PROMPT, output=("--output", output)):
        model = ("--model", "demo", "--device", "cpu", "--steps", 8)
        return cli("generate", prompt, *model, "--input", photos, *output, *extra)

    return run


def sidecars(folder):
    return {name: (folder / name).with_suffix(".txt").read_text() for name in NAMES}


def test_every_picture_is_answered_under_its_relative_path(caption, captions, output, tmp_path):
    status, out, err = caption("--csv", tmp_path / "a.csv")
    assert (status, out) == (0, "") and "4 of 4 requests" in err
    records = read_jsonl(output)
    assert {record["id"]: record["text"] for record in records} == captions
    assert all(record["images"] == [record["id"]] for record in records)
    rows = read_csv(tmp_path / "a.csv")
    assert [(row["images"], row["text"]) for row in rows] == list(captions.items())
    assert not list(tmp_path.rglob("*.txt"))


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("*.png", ["a.png"]),
        ("*", ["a.png", "b.v2.PNG"]),
        ("**/*.png", ["a.png", "trip [1]/deep/猫 d.png"]),
        ("**", NAMES),
        ("t*/?.bmp", ["trip [1]/c.bmp"]),
        ("trip [1]/*.bmp", ["c.bmp"]),
        ("trip [1]", ["c.bmp", "deep/猫 d.png"]),
        ("a.png", ["a.png"]),
    ],
)
def test_globs(photos, pattern, names):
    listing = list_media(photos / pattern)
    assert listing.names == names and (listing.folder / names[0]).is_file()


def test_links_and_files_with_no_suffix(photos, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    scene(0).save(tmp_path / "elsewhere" / "download", "JPEG")
    (photos / "link").symlink_to(tmp_path / "elsewhere")
    (photos / "trip [1]" / "loop").symlink_to(photos)
    assert list_media(photos).names == sorted([*NAMES, "link/download"])


def test_a_video_takes_only_the_options_for_videos(caption, photos, output):
    clips = pytest.importorskip("tests.clips", reason="needs PyAV")
    clips.write_clip(photos / "clip.mp4", 5)
    assert caption("--max-frames", 2, "--image-mode", "pad", "--steps", 1)[0] == 0
    (record,) = (record for record in read_jsonl(output) if "video" in record)
    assert record["id"] == record["video"] == "clip.mp4"


def test_a_damaged_picture_is_reported_and_tried_again(caption, photos, output):
    (photos / "cut.jpg").write_bytes(b"\xff\xd8")
    status, _, err = caption("--sidecar")
    assert status == 1 and "4 of 5" in err and "cut.jpg: not an image" in err
    assert not (photos / "cut.txt").exists()
    scene(9).save(photos / "cut.jpg")
    assert caption("--sidecar")[0] == 0
    assert (photos / "cut.txt").read_text() == read_jsonl(output)[-1]["text"]


def test_a_folder_may_move_grow_and_be_weeded(caption, photos, output, tmp_path):
    caption()
    before = read_jsonl(output)
    moved = photos.rename(tmp_path / "moved")
    scene(9).save(moved / "0.png")
    (moved / "a.png").unlink()
    status, _, err = caption("--input", moved, "--csv", tmp_path / "a.csv")
    assert status == 0 and "no longer in" in err
    *old, new = read_jsonl(output)
    assert old == before and new["id"] == "0.png"
    assert [row["id"] for row in read_csv(tmp_path / "a.csv")] == ["0.png", *NAMES[1:]]


def test_a_resume_refuses_another_prompt_folder_or_picture(caption, photos, output):
    caption()
    before = output.read_bytes()
    assert "prompt was" in caption(prompt="What?")[2]
    assert "changed or lacks" in caption("--input", photos / "trip [1]")[2]
    scene(9).save(photos / "a.png")
    assert "a.png is about another image" in caption()[2]
    assert output.read_bytes() == before


def test_sidecars_overwrite_nothing(caption, captions, photos):
    (photos / "a.txt").write_text("my own caption")
    status, _, err = caption("--sidecar")
    assert status == 0 and "1 of the sidecars already held other text" in err
    assert sidecars(photos) == captions | {"a.png": "my own caption"}
    assert not list(photos.rglob("*.lown"))


def test_missing_sidecars_come_from_the_records(caption, captions, photos, output):
    caption()
    before = output.read_bytes()
    for _ in range(2):
        status, _, err = caption("--sidecar")
        assert status == 0 and "warning" not in err
    assert sidecars(photos) == captions and output.read_bytes() == before


def test_sidecars_alone_resume_by_skipping(caption, captions, photos):
    (photos / "a.txt").write_text("my own caption")
    status, _, err = caption("--sidecar", output=())
    assert status == 0 and "skipping 1 files" in err and "3 of 3" in err
    assert sidecars(photos) == captions | {"a.png": "my own caption"}
    assert caption("--sidecar", output=())[0] == 0


def test_sidecars_that_would_clash_are_refused_first(caption, photos):
    early = ("--sidecar", "--model", "./absent")
    assert "would be overwritten" in caption(*early, "--csv", photos / "a.txt")[2]
    (photos / "pair.jsonl").write_text('{"images": ["a.png", "b.v2.PNG"]}')
    assert "one file in each" in caption(*early, "--input", photos / "pair.jsonl")[2]
    scene(9).save(photos / "a.jpg")
    assert "'a.jpg' and 'a.png' would share" in caption(*early)[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--input", ".", "--output", "o.jsonl"), "need a prompt"),
        (("--input", "list.txt", "--output", "o.jsonl"), "there is no prompt"),
        (("Hi", "--input", "*.gif", "--output", "o.jsonl"), "no picture or video"),
        (("Hi", "--input", "absent", "--output", "o.jsonl"), "no such file"),
        (("Hi", "--image", "a.png", "--sidecar"), "need --input"),
        (("--input", "a.png", "b.v2.PNG", "--output", "o.jsonl"), "glob in quotes"),
        (("--images", "a.png", "b.v2.PNG"), "--image before each"),
        (("--images", "a.png", "trip [1]/c.bmp"), "--image before each"),
        (("--images", "a.png", "mistyped.jpg"), "--image before each"),
        (("Hi", "--images", "a.png", "b.v2.PNG"), "--image before each"),
        (("--image", "a.png", "Is this a.png"), "no such folder"),
        (("--image", "a.png", "x" * 5000), "no such folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_named_before_the_model_loads(cli, photos, monkeypatch, arguments, message):
    monkeypatch.chdir(photos)
    (photos / "list.txt").write_text("a.png\n")
    status, _, err = cli("generate", "--model", "./absent", *arguments)
    assert status == 2 and message in err
