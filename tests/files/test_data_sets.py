"""Data sets as people hold them. The hub is never asked: a local folder has its layout."""

import base64
import datetime
import json
import random
import shutil
import sys
import tarfile
from types import SimpleNamespace

import pytest

from lown.demo import PROMPT
from lown.engine.planning import make_plan
from lown.evaluation import Sample, read_samples
from lown.vision.images import read_image
from support import data_forms
from support.data_forms import png_bytes, write_tar, write_tsv
from support.first_demo import FIRST_DEMO
from support.helpers import answer, demo_request, read_jsonl, scene, write_jsonl
from support.stand_ins import write_data_set

datasets = pytest.importorskip("datasets", minversion="5.2")
pytestmark = pytest.mark.filterwarnings("ignore:the data's field")
ROWS = [{"question": PROMPT, "image": png_bytes(scene(i)), "answer": f"No. {i}"} for i in range(3)]
BASE64 = [base64.b64encode(row["image"]).decode() for row in ROWS]
INSTRUCTION = "Answer with the option's letter from the given choices directly."
DEMO = ("--model", FIRST_DEMO, "--device", "cpu", "--steps", 2)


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
    assert status == 2 and "are image, query, day, fps" in err and "--column prompt=NAME" in err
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
    assert "need --data" in cli("tune", "--model", "demo", "--prompt", PROMPT)[2]


def test_a_folder_in_the_hubs_layout_has_splits_and_subsets(tmp_path):
    rows = [{"question": "Why?", "picture": scene(index), "imageId": "n1"} for index in range(3)]
    write_data_set(tmp_path, {"dev": rows[:1], "test": rows[1:]}, "en")
    scene(9).save(tmp_path / "teaser.png")
    with pytest.raises(ValueError, match="give --split, which is one of dev, test"):
        read_samples(tmp_path)
    with pytest.raises(ValueError, match=r"'cn' not found.*'en'"):
        read_samples(tmp_path, split="test", subset="cn")
    samples = read_samples(
        tmp_path, split="test", subset="en", prompt="What?", columns={"prompt": ""}
    )
    assert [(s.request.prompt, *pixels(s)) for s in samples] == [("What?", p) for p in scenes(1, 2)]


def write_card(folder, *configs):
    (folder / "README.md").write_text(f"---\n{json.dumps({'configs': configs})}\n---\n")


def test_a_card_may_name_its_default_subset(tmp_path):
    configs = []
    for name in ("en", "cn"):
        (tmp_path / f"{name}.csv").write_text(f"question,answer\n{name}?,007\n")
        configs.append({"config_name": name, "data_files": f"{name}.csv"})
    write_card(tmp_path, *configs)
    with pytest.raises(ValueError, match="give --subset, which is one of en, cn"):
        read_samples(tmp_path)
    write_card(tmp_path, configs[0], configs[1] | {"default": True})
    assert [(s.request.prompt, s.answers) for s in read_samples(tmp_path)] == [("cn?", ("007",))]


def test_a_table_on_the_hub_has_our_reader_and_the_hubs_pictures(tmp_path, monkeypatch):
    """The library's list of the files is replaced. They lie on a file system in memory."""
    import fsspec

    table = f"file_name,question,answer,seed\n1.png,Why?,007,{2**70}\n"
    files = {f"memory://{tmp_path}/metadata.csv": table.encode()}
    files[f"memory://{tmp_path}/1.png"] = ROWS[0]["image"]
    fsspec.filesystem("memory").pipe(files)
    builder = SimpleNamespace(config=SimpleNamespace(data_files={"test": list(files)}))
    monkeypatch.setattr(datasets, "get_dataset_default_config_name", lambda name: "default")
    monkeypatch.setattr(datasets, "load_dataset_builder", lambda name, subset: builder)
    monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "downloads")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.chdir(tmp_path)
    scene(5).save("1.png")
    (sample,) = read_samples("owner/set-v1.5")
    assert (pixels(sample), sample.answers, sample.request.seed) == (scenes(0), ("007",), None)


def test_offline_a_hub_id_is_read_from_the_cache(tmp_path, monkeypatch):
    write_data_set(tmp_path / "set", {"test": [{"question": "Why?", "image": scene(0)}]}, "en")
    cache = datasets.config.HF_DATASETS_CACHE
    datasets.load_dataset(str(tmp_path / "set"))
    shutil.move(cache / "set", cache / "owner___set")
    monkeypatch.chdir(tmp_path)
    assert pixels(*read_samples("owner/set")) == scenes(0)
    with pytest.raises(ValueError, match=r"the hub's data set owner/other: .*Offline"):
        read_samples("owner/other")
    for mistyped in ("set/absent", "absent/a.jsonl"):
        with pytest.raises(FileNotFoundError):
            read_samples(mistyped)


def test_no_table_of_a_folder_is_passed_over(tmp_path):
    def read(*names, **options):
        folder = tmp_path / "-".join([*names, *options]).replace("/", "_")
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            is_csv = name.endswith(".csv")
            (folder / name).write_text(f"prompt\n{name}" if is_csv else f'{{"prompt": "{name}"}}')
        return [sample.request.prompt for sample in read_samples(folder, **options)]

    assert read("batch1.csv", "batch2.csv") == ["batch1.csv", "batch2.csv"]
    assert read("a_val.csv", "dev/b.csv", "train.csv", split="dev") == ["a_val.csv", "dev/b.csv"]
    assert read("data/mini-00000-of-00001.csv", "test.csv", split="mini")[0].startswith("data/")
    with pytest.raises(ValueError, match=r"only some .*batch1\.csv, .*blood_test\.csv"):
        read("batch1.csv", "blood_test.csv")
    with pytest.raises(ValueError, match=r"several formats: .*a\.jsonl, .*b\.csv"):
        read("a.jsonl", "b.csv")


def test_a_metadata_file_in_each_subfolder_names_its_own_pictures(tmp_path):
    for index, name in enumerate("ab"):
        (tmp_path / name).mkdir()
        scene(index).save(tmp_path / name / "0.png")
        (tmp_path / name / "metadata.csv").write_text("file_name\n0.png\n")
    samples = read_samples(tmp_path, prompt="What?", split="train")
    assert [(s.id, pixels(s)) for s in samples] == [("a/0.png", scenes(0)), ("b/0.png", scenes(1))]


def test_class_labels_are_named(tmp_path):
    for index, name in enumerate(["cat", "dog"]):
        (tmp_path / name).mkdir()
        scene(index).save(tmp_path / name / "0.png")
    samples = read_samples(tmp_path, prompt="What?", columns={"answer": "label"})
    assert [(s.answers, pixels(s)) for s in samples] == [
        (("cat",), scenes(0)),
        (("dog",), scenes(1)),
    ]


def test_a_tars_picture_is_its_own_whatever_its_suffix(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scene(5).save("1.png")
    files = {"1.png": ROWS[0]["image"], "._1.png": b"from a Mac", "2.JPG": ROWS[1]["image"]}
    samples = read_samples(write_tar(tmp_path / "a.tgz", files, "w:gz"), prompt="What?")
    assert [pixels(sample) for sample in samples] == [scenes(0), scenes(1)]


def test_a_tar_that_is_cut_anywhere_is_refused(tmp_path):
    path = write_tar(tmp_path / "a.tar", {f"{i}.png": ROWS[0]["image"] for i in range(3)})
    whole = path.read_bytes()
    with tarfile.open(path) as tar:
        last = tar.getmembers()[-1]
    for length in (100, last.offset, last.offset + 100, last.offset_data + 100):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"a\.tar: "):
            read_samples(path, prompt="What?")


def test_typed_cells_are_read_as_they_were_written(tmp_path):
    def read(feature, answer, answer_as=None, **cells):
        rows = datasets.Dataset.from_list([{"question": "?", "answer": answer, **cells}])
        rows.cast_column("answer", feature).to_parquet(tmp_path / "a.parquet")
        path = tmp_path / "a.parquet"
        return read_samples(path, columns={"image": ""}, answer_as=answer_as)[0].answers

    animals, digits = (datasets.ClassLabel(names=n) for n in (["cat", "dog"], list("1234")))
    assert read(datasets.Value("float32"), 0.1) == ("0.1",)
    assert read(datasets.List(animals), [1, 0]) == ("dog", "cat")
    assert read(datasets.Json(), '["a", 1]') == ("a", "1")
    assert read(animals, -1) == ()
    with pytest.raises(ValueError, match="index of choice C or the number of choice B"):
        read(digits, 1, choices=list("wxyz"))
    assert read(digits, 1, "number", choices=list("wxyz")) == ("B",)


def test_a_column_is_an_option_in_a_table_of_text_and_not_in_a_data_set(tmp_path):
    rows = [ROWS[0] | {"seed": 3}]
    with pytest.warns(UserWarning, match="'seed' sets that option"):
        assert read_samples(data_forms.json_lines(tmp_path, rows))[0].request.seed == 3
    path = data_forms.parquet(tmp_path, rows)
    with pytest.warns(UserWarning, match="give --column seed=seed"):
        assert read_samples(path)[0].request.seed is None
    assert read_samples(path, columns={"seed": "seed"})[0].request.seed == 3


def test_embedded_pictures_come_before_a_name_and_a_series_keeps_its_order(tmp_path):
    first, second = ({"bytes": row["image"], "path": "label.png"} for row in ROWS[:2])
    for name, pictures in {
        "named.parquet": {"image": "absent.png", "decoded_image": first},
        "series.parquet": {"image_2": second, "image_1": first, "image_3": None},
    }.items():
        datasets.Dataset.from_list([{"question": "Why?", **pictures}]).to_parquet(tmp_path / name)
    assert pixels(*read_samples(tmp_path / "named.parquet")) == scenes(0)
    assert pixels(*read_samples(tmp_path / "series.parquet")) == scenes(0, 1)


def test_a_folder_of_text_tables_is_a_data_set(tmp_path):
    write_jsonl(tmp_path / "test.jsonl", [{"question": "Why?", "image": BASE64[0]}])
    assert pixels(*read_samples(tmp_path)) == scenes(0)


def test_mistakes_name_their_remedy(tmp_path, monkeypatch):
    both = {"a.png": ROWS[0]["image"], "a.mask.png": ROWS[1]["image"], "a.txt": b"Why?"}
    tar = write_tar(tmp_path / "a.tar", both)
    assert pixels(*read_samples(tar, columns={"image": "png", "prompt": "txt"})) == scenes(0)
    datasets.Dataset.from_list([{"question": "Why?", "blob": b"x"}]).to_parquet(
        tmp_path / "blob.parquet"
    )
    (tmp_path / "cut.parquet").write_bytes((tmp_path / "blob.parquet").read_bytes()[:-20])
    (tmp_path / "a.csv").write_text("query,picture\nWhy?,a.png\n")
    for name, options, message in [
        ("a.tar", {"prompt": "?"}, r"\(mask.png, png\): choose one, as in --column image="),
        (
            "a.tar",
            {"columns": {"image": "png", "prompt": "txt", "id": "jpg"}},
            "no column 'jpg'.* are mask.png, png, txt",
        ),
        ("a.tar", {"columns": {"imgae": "png"}}, "did you mean 'image'"),
        ("a.tar", {"split": "test"}, "only a folder or a hub id"),
        ("blob.parquet", {}, "no image is found.* question, blob.*--column image=NAME"),
        ("cut.parquet", {}, "cut.parquet: .*magic bytes"),
        ("a.csv", {}, "'query,picture'.*--column prompt=NAME"),
        ("a.csv", {"columns": {"prompt": "query"}}, "no image is found.*--column image=picture"),
    ]:
        with pytest.raises(ValueError, match=message):
            read_samples(tmp_path / name, **options)
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(ValueError, match=r"\.\[data\]"):
        read_samples(tmp_path / "blob.parquet")


def test_a_data_sets_other_columns_stop_nothing(tmp_path):
    others = ["question_id", "questionId", "imageId", "image_id", "answer_type", "fullAnswer"]
    others += ["question_type", "image_path", "speed", "step", "max_length", "captions", "hint"]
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

    rows = [row(4, BASE64[0], "Look.", "a dog"), row(5, str(BASE64[1:])), row(6, 4.0)]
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


@pytest.mark.parametrize("answer_as", ["letter", "text", "index", "number"])
def test_seeded_answers_give_the_right_letter_or_are_refused(tmp_path, answer_as):
    rng, num_refused = random.Random(0), 0
    for _ in range(60):
        choices = rng.sample([*"0123ABCD", "cat", "nan"], rng.randint(2, 5))
        index = rng.randrange(len(choices))
        letter = "ABCDE"[index]
        spellings = {"letter": letter, "text": choices[index], "index": index, "number": index + 1}
        row = {"question": "?", "options": choices, "answer": spellings[answer_as]}
        path = write_jsonl(tmp_path / "a.jsonl", [row])
        assert read_samples(path, answer_as=answer_as)[0].answers == (letter,)
        try:
            # Nothing in a row tells that its answer counts from 1.
            assert read_samples(path)[0].answers == (letter,) or answer_as == "number"
        except ValueError as error:
            assert "--answer-as" in str(error)
            num_refused += 1
    assert 0 < num_refused < 40


def read_row(folder, **row):
    return read_samples(write_jsonl(folder / "a.jsonl", [{"question": "Who?", **row}]))[0]


@pytest.mark.parametrize(
    "row",
    [
        {"choices": ["cat", "nan"], "answer": 1},
        {"choices": ["A. cat", "B. nan"], "answer": "B. nan"},
        {"choices": {"A": "cat", "b": "nan"}, "answer": "(b)"},
        {"options": "['cat' 'nan']", "answer": "nan"},
        {"choice_a": "cat", "choice_b": "nan", "choice_c": None, "answer": "B"},
        {"A": "cat", "B": "nan", "x": 12, "y": 3, "answer": "B"},
    ],
)
def test_choices_are_laid_out_however_they_are_given(tmp_path, row):
    laid_out = f"Who?\nA. cat\nB. nan\n{INSTRUCTION}"
    sample = read_row(tmp_path, **row)
    assert (sample.request.prompt, sample.answers) == (laid_out, ("B",))
    chat = read_row(tmp_path, **row, question=[{"role": "user", "content": "Who?"}])
    assert chat.request.prompt == [{"role": "user", "content": laid_out}]


def test_choices_that_are_listed_already_and_answers_that_are_unclear(tmp_path, cli):
    listed = read_row(tmp_path, question="Who? (A) x (B) y", choices=["A. x", "B. y"], answer="y")
    assert (listed.request.prompt, listed.answers) == ("Who? (A) x (B) y", ("B",))
    assert read_row(tmp_path, choices=["x", "y", "x"], answer="x").answers == ("A", "C")
    for choices, right, message in [
        (["1. x", "2. y", "3. z"], 2, "give --answer-as index or number"),
        (["x", "y"], 2, "is not the letter, text or index"),
        (["x", "", "z"], "B", "is not the letter, text or index"),
        (["x", "y"], "?", "give --column answer="),
        ([1, 2, 3, 4], 2, "text of choice B or the index of choice C"),
    ]:
        with pytest.raises(ValueError, match=message):
            read_row(tmp_path, choices=choices, answer=right)
    status, out, _ = cli("evaluate", *DEMO, "--data", tmp_path / "a.jsonl", "--answer-as", "text")
    assert status == 0 and "picked none" in out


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
