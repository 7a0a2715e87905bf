"""From a folder of pictures to captions."""

import errno
import glob
import os
import random
from pathlib import Path

import pytest

from lown.demo import PROMPT
from lown.files.drafts import remove_stray_drafts
from lown.files.folders import list_media
from lown.files.outputs import write_atomically
from lown.files.walking import find_files
from support.documents import THUMBNAIL, pdf, tiff
from support.first_demo import FIRST_DEMO
from support.helpers import answer, demo_request, read_jsonl, scene
from support.stored_records import read_csv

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
        model = ("--model", FIRST_DEMO, "--device", "cpu", "--steps", 8)
        return cli("generate", prompt, *model, "--input", photos, *output, *extra)

    return run


def sidecars(folder):
    return {name: (folder / name).with_suffix(".txt").read_text() for name in NAMES}


def test_every_picture_is_answered_under_its_relative_path(caption, captions, output, tmp_path):
    status, out, err = caption("--csv", tmp_path / "a.csv")
    assert (status, out) == (0, "") and "4 of 4 requests" in err
    assert "skipped: 1 with no suffix, 1 .db, 1 .md" in err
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


@pytest.mark.parametrize("pattern", ["", "**", "**/*.*", "**/**/*"])
def test_a_folder_and_a_glob_find_each_file_once(photos, pattern):
    for name in ("@eaDir", "#recycle", "$RECYCLE.BIN", "lost+found"):
        (photos / name).mkdir()
        scene(0).save(photos / name / "0.png")
    (photos / "camera.HIF").touch()
    (photos / "trip [1]" / "up").symlink_to("..")
    (photos / "trip [1]" / "deep" / "up").symlink_to("../..")
    (photos / "a link").symlink_to("trip [1]/deep")
    assert list_media(photos / pattern).names == sorted([*NAMES, "camera.HIF"])


def test_a_folder_that_cannot_be_read_is_a_failure(caption, photos, output, monkeypatch):
    real_listdir = os.listdir

    def listdir(folder):
        if Path(folder).name == "deep":
            raise PermissionError(errno.EACCES, "Permission denied", str(folder))
        return real_listdir(folder)

    with monkeypatch.context() as locked:
        locked.setattr(os, "listdir", listdir)
        status, _, err = caption("--sidecar")
        assert status == 1 and "3 of 4" in err and "deep: the folder cannot be read (Perm" in err
        with pytest.raises(PermissionError):
            list_media(photos / "trip [1]" / "deep")
    assert caption()[0] == 0
    assert sorted(record["id"] for record in read_jsonl(output)) == NAMES


def test_seeded_globs_match_as_the_standard_librarys_do(tmp_path):
    rng = random.Random(0)
    for _ in range(60):
        folder = tmp_path.joinpath(*rng.choices(["a", "ab", ".c"], k=rng.randint(0, 3)))
        folder.mkdir(parents=True, exist_ok=True)
        (folder / rng.choice(["a.png", "b.png", ".a.png"])).touch()
    for _ in range(200):
        folders = rng.choices(["*", "**", "a", "a?", ".*", ".c"], k=rng.randint(0, 3))
        pattern = str(tmp_path.joinpath(*folders, rng.choice(["*", "**", "[a].png", ".*"])))
        expected = {Path(name) for name in glob.glob(pattern, recursive=True)}  # noqa: PTH207
        assert find_files(pattern)[1] == sorted(path for path in expected if path.is_file())


def test_a_video_takes_only_the_options_for_videos(caption, photos, output):
    clips = pytest.importorskip("support.clips", reason="needs PyAV")
    clips.write_clip(photos / "clip.mp4", 5)
    assert caption("--max-frames", 2, "--image-mode", "pad", "--steps", 1)[0] == 0
    (record,) = (record for record in read_jsonl(output) if "video" in record)
    assert record["id"] == record["video"] == "clip.mp4"


def test_each_page_has_a_record_and_a_sidecar(caption, captions, photos, output):
    (photos / "a.tif").write_bytes(tiff(scene(1), (scene(0), THUMBNAIL), scene(2)))
    (photos / "a.pdf").write_bytes(pdf(scene(3), scene(0)))
    (photos / "download").write_bytes(pdf(scene(0)))
    (photos / "one.tif").write_bytes(tiff((scene(0), THUMBNAIL), scene(3)))
    (photos / "cut.pdf").write_bytes(b"%PDF-1.4")
    assert "3 of 3" in caption("--limit", 3, "--sidecar")[2]
    status, _, err = caption("--sidecar")
    assert status == 1 and "10 of 11" in err and "cut.pdf: the PDF is" in err and ".txt" not in err

    records = {record["id"]: record for record in read_jsonl(output)}
    pages = ["a.pdf#page=1", "a.pdf#page=2", "a.tif#page=1", "a.tif#page=2", "download#page=1"]
    assert records.keys() == {*NAMES, *pages, "one.tif", "cut.pdf"}
    assert len({records[page]["media"] for page in pages}) == len(pages)
    texts = [records[key]["text"] for key in ("a.tif#page=1", "a.tif#page=2", "one.tif")]
    assert texts == list(captions.values())[1:]
    for page in pages:
        assert (photos / f"{page.replace('#page=', '.page')}.txt").read_text() == records[page][
            "text"
        ]

    (photos / "a.tif").write_bytes(tiff(scene(2), scene(1)))
    assert "is about another image" in caption()[2]


def test_records_that_know_no_pages_gain_them(caption, photos, output, monkeypatch):
    (photos / "scan.tif").write_bytes(tiff(scene(0), scene(1)))
    alone = ("--input", photos / "*.tif")
    with monkeypatch.context() as earlier:
        earlier.setattr("lown.files.folders.page_sizes", lambda path: [])
        caption(*alone)
    status, _, err = caption(*alone)
    assert status == 0 and "warning" not in err
    ids = [record["id"] for record in read_jsonl(output)]
    assert sorted(ids) == ["scan.tif", "scan.tif#page=1", "scan.tif#page=2"]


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


def test_sidecars_that_cannot_be_any_requests_are_refused_first(caption, photos):
    early = ("--sidecar", "--model", "./absent")
    assert "would be overwritten" in caption(*early, "--csv", photos / "a.txt")[2]
    (photos / "pair.jsonl").write_text('{"images": ["a.png", "b.v2.PNG"]}')
    assert "one file in each" in caption(*early, "--input", photos / "pair.jsonl")[2]


def test_a_sidecar_fails_alone(caption, captions, photos, monkeypatch, tmp_path):
    """Two pictures clash, one has a name that is too long, and one folder is read-only."""
    longest, too_long = "x" * 251 + ".png", "y" * 254
    for name in ("a.jpg", longest, too_long):
        scene(9).save(photos / name, "PNG")
    (photos / "b.v2.txt").touch()
    real_open = Path.open

    def open_unless_read_only(path, mode="r", *args, **options):
        if path.parent.name == "deep" and "r" not in mode:
            raise PermissionError(errno.EACCES, "Permission denied")
        return real_open(path, mode, *args, **options)

    monkeypatch.setattr(Path, "open", open_unless_read_only)
    for flags in (("--output", tmp_path / "a.jsonl", "--csv", tmp_path / "a.csv"), ()):
        status, _, err = caption("--sidecar", output=flags)
        assert status == 1 and "4 failed" in err and "'a.jpg' and 'a.png' would share" in err
        assert "Permission denied" in err and "File name too long" in err
    written = {path.name: path.read_text() for path in photos.rglob("*.txt")}
    assert written.keys() == {"b.v2.txt", "c.txt", "x" * 251 + ".txt"}
    assert written["b.v2.txt"] == captions["b.v2.PNG"]
    rows = read_csv(tmp_path / "a.csv")
    assert all(row["text"] for row in rows) and sum(bool(row["error"]) for row in rows) == 4


def test_two_runs_may_write_one_sidecar(tmp_path):
    def second_run_meanwhile():
        yield b"a "
        write_atomically(tmp_path / "a.txt", [b"a cat"])
        yield b"cat"

    write_atomically(tmp_path / "a.txt", second_run_meanwhile())
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.txt": "a cat"}


def test_a_killed_runs_draft_is_removed(caption, photos):
    (photos / "trip [1]" / ".0123456789abcdef.lown").write_text("half a capt")
    (photos / ".my notes.lown").touch()
    assert caption("--sidecar", output=())[0] == 0
    assert [path.name for path in photos.rglob("*.lown")] == [".my notes.lown"]


def test_a_running_runs_draft_is_kept(caption, captions, photos, monkeypatch):
    real_replace = Path.replace

    def replace_after_another_run(draft, path):
        remove_stray_drafts(draft.parent)
        return real_replace(draft, path)

    monkeypatch.setattr(Path, "replace", replace_after_another_run)
    assert caption("--sidecar", output=())[0] == 0
    assert sidecars(photos) == captions


def test_an_output_replaces_only_its_own_kind(caption, photos, demo_copy, output, tmp_path):
    assert caption("--csv", tmp_path / "table.txt")[0] == 0
    records = output.rename(tmp_path / "records.csv")
    (photos / "labels.csv").write_text("a,b")
    (tmp_path / "typo.jsonl").write_text('{"image": "photos/a.png", "stpes": 2}')
    for path in (demo_copy / "config.json", records, photos / "labels.csv", photos / "a.png"):
        before = path.read_bytes()
        source = tmp_path / "typo.jsonl" if path.suffix == ".png" else photos
        status, _, err = caption("--csv", path, "--input", source)
        assert status == 2 and "would be overwritten" in err and path.read_bytes() == before
    header = (tmp_path / "table.txt").read_text("utf-8-sig").splitlines()[0]
    (tmp_path / "saved again.csv").write_text(header.replace('"', "").replace(",", ";"))
    for name in ("table.txt", "saved again.csv"):
        assert caption("--csv", tmp_path / name)[0] == 0


def test_a_limit_may_be_raised_and_lowered(caption, output):
    for limit, stored in [(2, 2), (3, 3), (1, 3)]:
        assert f"{limit} of {limit} requests" in caption("--limit", limit)[2]
        assert len(read_jsonl(output)) == stored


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
