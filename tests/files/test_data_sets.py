"""Data sets as people hold them. The hub is never asked: a local folder has its layout."""

import base64
import datetime
import json
import random
import sys
import zipfile

import pytest

from lown.demo import PROMPT
from lown.engine.planning import make_plan
from lown.evaluation import Sample, read_samples
from lown.vision.images import read_image
from tests.evaluation.stand_ins import write_data_set
from tests.files import data_forms
from tests.files.data_forms import png_bytes, write_tar, write_tsv
from tests.helpers import answer, demo_request, read_jsonl, scene, write_jsonl

datasets = pytest.importorskip("datasets", minversion="5.2")
pytestmark = pytest.mark.filterwarnings("ignore:the data's field")
ROWS = [{"question": PROMPT, "image": png_bytes(scene(i)), "answer": f"No. {i}"} for i in range(3)]
BASE64 = [base64.b64encode(row["image"]).decode() for row in ROWS]
INSTRUCTION = "Answer with the option's letter from the given choices directly."
DEMO = ("--model", "demo", "--device", "cpu", "--steps", 2)


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def pixels(sample):
    images = sample.request.images
    return [read_image(each).tobytes() for each in (images if type(images) is list else [images])]


def scenes(*indices):
    return [scene(index).tobytes() for index in indices]


@pytest.mark.parametrize("form", data_forms.FORMS, ids=lambda form: form.__name__)
def test_every_form_gives_the_same_samples(demo, tmp_path, form):
    source = form(tmp_path, ROWS)
    samples = read_samples(source)
    prompt_ids = make_plan(demo.parts, demo_request()).prompt_ids.tolist()
    assert [(sample.id, sample.answers) for sample in samples] == [
        (index, (f"No. {index}",)) for index in range(3)
    ]
    for index, sample in enumerate(samples):
        assert pixels(sample) == scenes(index)
        assert make_plan(demo.parts, sample.request).prompt_ids.tolist() == prompt_ids
    assert len(read_samples(source, 2)) == 2


def test_every_command_reads_a_data_set_with_the_same_flags(cli, demo, tmp_path):
    when = datetime.date(2020, 1, 2)
    rows = [{"image": row["image"], "query": PROMPT, "day": when, "fps": "high"} for row in ROWS]
    source = data_forms.parquet(tmp_path, rows)
    status, _, err = cli("evaluate", *DEMO, "--data", source)
    assert status == 2 and "are image, query, day, fps" in err and "--column prompt=query" in err
    flags = (*DEMO, "--column", "prompt=Query", "--column", "metadata=day", "--limit", 2)
    for command in (["evaluate"], ["tune", "--policy", "lown"], ["measure", "dependence"]):
        assert cli(*command, *flags, "--data", source)[0] == 0
    for _ in range(2):
        assert cli("generate", *flags, "--input", source, "--output", tmp_path / "a.jsonl")[0] == 0
    records = read_jsonl(tmp_path / "a.jsonl")
    assert sorted((r["id"], r["text"], r["metadata"]) for r in records) == [
        (index, answer(demo, demo_request(index, steps=2)).text, "2020-01-02") for index in (0, 1)
    ]


def test_a_folder_of_pictures_takes_a_prompt(cli, tmp_path):
    data_forms.with_files(tmp_path, ROWS)
    (tmp_path / "backup.tar").touch()
    status, out, err = cli("evaluate", *DEMO, "--data", tmp_path, "--prompt", PROMPT, "--json")
    assert status == 0 and json.loads(out)["samples"] == 3 and "1 .tar" in err
    (tmp_path / "backup.tar").unlink()
    assert "need a prompt, as in --prompt" in cli("tune", *DEMO, "--data", tmp_path)[2]
    assert "need --data" in cli("tune", *DEMO, "--prompt", PROMPT)[2]


def test_a_folder_in_the_hubs_layout_has_splits_and_subsets(tmp_path):
    rows = [{"question": "Why?", "picture": scene(index), "imageId": "n1"} for index in range(3)]
    write_data_set(tmp_path, {"dev": rows[:1], "test": rows[1:]}, "en")
    scene(9).save(tmp_path / "teaser.png")
    with pytest.raises(ValueError, match="give --split, which is one of dev, test"):
        read_samples(tmp_path)
    with pytest.raises(ValueError, match="unknown subset 'cn'"):
        read_samples(tmp_path, split="test", subset="cn")
    samples = read_samples(
        tmp_path, split="test", subset="en", prompt="What?", columns={"prompt": ""}
    )
    assert [(s.request.prompt, *pixels(s)) for s in samples] == [("What?", p) for p in scenes(1, 2)]


def test_a_hub_id_goes_to_the_library_and_a_mistyped_path_does_not(tmp_path, monkeypatch):
    write_data_set(tmp_path / "hub", {"test": [{"question": "Why?", "image": scene(0)}]})
    monkeypatch.chdir(tmp_path)
    for name in ("get_dataset_config_names", "load_dataset_builder"):

        def from_folder(path, *args, function=getattr(datasets, name), **options):  # noqa: B008
            if path != "owner/set-v1.5":
                raise ConnectionError("offline")
            return function(str(tmp_path / "hub"), *args, **options)

        monkeypatch.setattr(datasets, name, from_folder)
    assert pixels(*read_samples("owner/set-v1.5")) == scenes(0)
    with pytest.raises(ValueError, match=r"no such file or folder, and the hub .*offline"):
        read_samples("owner/other")
    for mistyped in ("hub/absent", "absent/a.jsonl"):
        with pytest.raises(FileNotFoundError):
            read_samples(mistyped)


def test_class_labels_are_named(tmp_path):
    for index, name in enumerate(["cat", "dog"]):
        (tmp_path / name).mkdir()
        scene(index).save(tmp_path / name / "0.png")
    samples = read_samples(tmp_path, prompt="What?", columns={"answer": "label"})
    assert [(s.answers, pixels(s)) for s in samples] == [
        (("cat",), scenes(0)),
        (("dog",), scenes(1)),
    ]


def test_pictures_come_out_of_an_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "train.zip", "w") as archive:
        archive.writestr("0.png", ROWS[0]["image"])
    assert pixels(*read_samples(tmp_path, prompt="What?", split="train")) == scenes(0)


def test_a_picture_that_the_library_drops_from_a_tar_is_missed(tmp_path):
    files = {}
    for index in range(7):
        files |= {
            f"{index}.{'png' if index < 6 else 'jpg'}": ROWS[0]["image"],
            f"{index}.txt": b"a",
        }
    with pytest.raises(ValueError, match=r"row 7: the sample 6 has no \.png file"):
        read_samples(write_tar(tmp_path / "a.tar", files), columns={"prompt": "txt"})


def test_embedded_pictures_come_before_a_name_and_a_series_keeps_its_order(tmp_path):
    first, second = ({"bytes": row["image"], "path": "label.png"} for row in ROWS[:2])
    for name, pictures in {
        "named": {"image": "absent.png", "decoded_image": first},
        "series": {"image_1": first, "image_2": second, "image_3": None},
    }.items():
        datasets.Dataset.from_list([{"question": "Why?", **pictures}]).to_parquet(tmp_path / name)
    assert pixels(*read_samples(tmp_path / "named")) == scenes(0)
    assert pixels(*read_samples(tmp_path / "series")) == scenes(0, 1)


def test_a_folder_of_text_tables_is_a_data_set(tmp_path):
    write_jsonl(tmp_path / "test.jsonl", [{"question": "Why?", "image": BASE64[0]}])
    assert pixels(*read_samples(tmp_path)) == scenes(0)


def test_mistakes_name_their_remedy(tmp_path, monkeypatch):
    both = {"a.png": ROWS[0]["image"], "a.mask.png": ROWS[1]["image"], "a.txt": b"Why?"}
    tar = write_tar(tmp_path / "a.tar", both)
    assert pixels(*read_samples(tar, columns={"image": "png", "prompt": "txt"})) == scenes(0)
    datasets.Dataset.from_list([{"question": "Why?", "blob": b"x"}]).to_parquet(tmp_path / "blob")
    (tmp_path / "cut.parquet").write_bytes((tmp_path / "blob").read_bytes()[:-20])
    (tmp_path / "a.csv").write_text("query,picture\nWhy?,a.png\n")
    for name, options, message in [
        ("a.tar", {"prompt": "?"}, "several columns hold pictures.*--column image=png"),
        ("a.tar", {"columns": {"image": "jpg"}}, "no column 'jpg'.* are png, mask.png, txt"),
        ("a.tar", {"columns": {"imgae": "png"}}, "did you mean 'image'"),
        ("a.tar", {"split": "test"}, "only a folder or a hub id"),
        ("blob", {}, "no image is found.* question, blob.*--column image=blob"),
        ("cut.parquet", {}, "cut.parquet: the data set cannot be read"),
        ("a.csv", {}, "'query', 'picture'.*--column prompt=NAME"),
    ]:
        with pytest.raises(ValueError, match=message):
            read_samples(tmp_path / name, **options)
    with pytest.warns(UserWarning, match="no image is found.*--column image=picture"):
        read_samples(tmp_path / "a.csv", columns={"prompt": "query"})
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(ValueError, match=r"\.\[data\]"):
        read_samples(tar)


def test_a_data_sets_other_columns_stop_nothing(tmp_path):
    others = ["question_id", "questionId", "imageId", "image_id", "answer_type", "fullAnswer"]
    others += ["question_type", "image_path", "speed", "step", "max_length", "options", "hint"]
    answers = [{"answer": "yes", "answer_id": 1}, {"answer": "no", "answer_id": 2}]
    row = {"question": "Why?", "image": "a.png", "answers": answers, **dict.fromkeys(others, "7")}
    (sample,) = read_samples(write_jsonl(tmp_path / "a.jsonl", [row]))
    assert (sample.request.prompt, sample.request.images) == ("Why?", tmp_path / "a.png")
    assert sample.answers == ("yes", "no")


def test_llavas_mark_places_the_picture(tmp_path):
    def read(*texts, **media):
        turns = [{"from": ("human", "gpt")[i % 2], "value": text} for i, text in enumerate(texts)]
        return read_samples(write_jsonl(tmp_path / "a.jsonl", [{"conversations": turns, **media}]))

    (sample,) = read("Who?\n<image>", "A cat.", "Where?", "Here.", image="a.png")
    assert sample.answers == ("Here.",) and sample.request.prompt == [
        {"role": "user", "content": ["Who?\n", {"type": "image"}]},
        {"role": "assistant", "content": "A cat."},
        {"role": "user", "content": "Where?"},
    ]
    (sample,) = read("<image>\nWho?", video="a.mp4")
    assert sample.request.prompt[0]["content"] == [{"type": "video"}, "Who?"] and not sample.answers
    with pytest.raises(ValueError, match="line 1: the conversation has 2 <image> marks for 1"):
        read("<image><image>", "No.", image="a.png")


def test_vlmevalkits_table(tmp_path):
    def row(index, image, hint="", last=""):
        choices = {"A": "a cat", "B": "None", "C": last, "D": ""}
        return {"index": index, "question": "Who?", "hint": hint, **choices, "answer": "B"} | {
            "image": image,
            "image_path": "label.jpg",
        }

    rows = [row(4, BASE64[0], "Look.", "a dog"), row(5, str(BASE64[1:]), "nan", "nan"), row(6, 4.0)]
    first, second, third = read_samples(write_tsv(tmp_path / "a.tsv", rows))
    assert first.request.prompt == f"Look.\nWho?\nA. a cat\nB. None\nC. a dog\n{INSTRUCTION}"
    assert second.request.prompt == f"Who?\nA. a cat\nB. None\n{INSTRUCTION}"
    assert (first.answers, first.choices) == (("B",), ("a cat", "None", "a dog"))
    assert [pixels(each) for each in (first, second, third)] == [scenes(0), scenes(1, 2), scenes(0)]
    (plain,) = read_samples(tmp_path / "a.tsv", 1, columns={"choices": ""})
    assert (plain.request.prompt, plain.choices) == ("Who?", ())
    with pytest.raises(ValueError, match="line 3: the image is that of index 9"):
        read_samples(write_tsv(tmp_path / "a.tsv", [rows[0], row(7, 9)]))


def test_an_error_quotes_only_the_start_of_a_long_value(cli, tmp_path):
    data = write_tsv(tmp_path / "a.tsv", [{"question": "Who?", "image": "Zm9v" * 50_000}])
    status, _, err = cli("evaluate", *DEMO, "--data", data)
    assert status == 2 and "line 2" in err and "no such file" in err and len(err) < 1000


@pytest.mark.parametrize("spell", ["letter", "index", "index as text", "text"])
def test_seeded_choices_give_the_right_letter_however_the_answer_is_spelled(tmp_path, spell):
    rng, rows, letters = random.Random(0), [], []
    for number in range(100):
        # After the first row, which shows how answers are spelled, choices look like indices.
        choices = [str(each) for each in rng.sample(range(9), rng.randint(2, 9))]
        choices = choices if number else ["x", "y"] if "index" in spell else ["7", "8"]
        index = rng.randrange(len(choices))
        letters.append(("ABCDEFGHI"[index],))
        spellings = {"letter": f"({letters[-1][0]})", "index": index, "text": choices[index]}
        rows.append(
            {"question": "?", "options": choices, "answer": spellings.get(spell, f"{index}")}
        )
    assert [s.answers for s in read_samples(write_jsonl(tmp_path / "a.jsonl", rows))] == letters


def test_choices_that_are_listed_already_and_answers_that_are_unclear(tmp_path):
    def read(**row):
        return read_samples(write_jsonl(tmp_path / "a.jsonl", [{"question": "Who?", **row}]))[0]

    listed = read(question="Who? (A) x (B) y", choices=["A. x", "B. y"], answer="y")
    assert (listed.request.prompt, listed.answers) == ("Who? (A) x (B) y", ("B",))
    with pytest.raises(ValueError, match="text of choice A, or the index of choice B"):
        read(choices=["1", "2"], answer="1")
    with pytest.raises(ValueError, match="not the letter, the text or the index"):
        read(choices=["x", "y"], answer=2)


@pytest.mark.parametrize(
    ("given", "answers"), [("yes", ("yes",)), (0, ("0",)), ([1, "a"], ("1", "a"))]
)
def test_a_bare_answer_is_one_answer(given, answers):
    assert Sample(0, demo_request(), given).answers == answers


def test_a_data_sets_folder_may_move_between_runs(tmp_path):
    (tmp_path / "here").mkdir()
    (before,) = read_samples(data_forms.image_folder(tmp_path / "here", ROWS[:1]))
    (after,) = read_samples((tmp_path / "here").rename(tmp_path / "there"))
    assert after.fingerprint == before.fingerprint and pixels(after) == scenes(0)
