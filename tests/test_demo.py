import json
import random
from dataclasses import replace
from statistics import fmean

import pytest
from PIL import Image

import lown
from lown import demo as demo_files
from lown.demo import export, hints, optimising, questions, scenes, train
from lown.evaluation import compare, demo_samples
from support.helpers import bundled_scene
from support.stored_records import read_csv

TWO_FIGURES = (
    scenes.Figure("red", "circle", "top left", 30, 30, 20),
    scenes.Figure("blue", "cross", "top right", 90, 30, 20),
)


@pytest.mark.parametrize("size", [(128, 128), (400, 300), (300, 400), (480, 270)])
def test_it_gets_the_facts_right_on_unseen_scenes(bundled, size):
    unseen = [scenes.make_scene("test", 7, index) for index in range(16)]
    requests = [lown.Request(demo_files.PROMPT, [each.draw().resize(size)]) for each in unseen]
    results = bundled.generate_batch(requests)
    assert fmean(s.fact_score(r.text) for s, r in zip(unseen, results, strict=True)) >= 0.95
    assert results[0].cost.visual_tokens >= 256
    assert sum(file.stat().st_size for file in demo_files.CHECKPOINT.iterdir()) < 3_000_000


def test_it_answers_questions_and_one_step_is_too_few_for_a_list(bundled):
    (short,) = compare(bundled, demo_samples(30, 7, task="short"), ["lown"]).rows
    lists = compare(bundled, demo_samples(12, 7, task="lists"), ["baseline", "baseline,steps=1"])
    baseline, one_step = lists.rows
    assert short.score >= 0.9 and baseline.score >= 0.8 and one_step.score < 0.7


def test_the_bundled_picture_is_chosen_by_its_scene_alone():
    with Image.open(demo_files.PICTURE) as picture:
        assert picture.convert("RGB").tobytes() == bundled_scene().draw().tobytes()


def test_the_answers_are_the_scenes_facts():
    scene, rng = scenes.Scene(TWO_FIGURES, 220), random.Random(0)
    asked = [questions.short_answer(scene, rng) for _ in range(5000)]
    answers = {question.prompt: question.answers for question in asked}
    expected = {
        "What colour is the shape in the top left corner?": "red",
        "What colour is the cross?": "blue",
        "What shape is in the top right corner?": "cross",
        "What shape is in the bottom right corner?": "none",
        "Where is the red circle?": "top left",
        "How many shapes are there?": "2",
        "Is there a red circle?": "yes",
        "Is there a red cross?": "no",
    }
    assert {prompt: answers[prompt] for prompt in expected} == {
        prompt: (answer,) for prompt, answer in expected.items()
    }
    for _ in range(100):
        choice = questions.lettered_choice(scene, rng)
        (right,) = answers[choice.prompt.partition("\n")[0]]
        assert f"\n{choice.answers[0]}. {right}\n" in choice.prompt
        assert len(set(choice.choices)) == 4
    entries = [{"colour": "red", "shape": "circle"}, {"colour": "blue", "shape": "cross"}]
    lists = [json.loads(text)["shapes"] for text in questions.json_list(scene, rng).answers]
    assert lists == [entries, entries[::-1]]


def test_hints_name_a_words_figures_a_letters_choice_and_the_answer():
    scene = scenes.Scene(TWO_FIGURES, 220)
    words = ["where", "cross", "A", "red", "B", "green"]
    question = questions.Question("", ("B",), choices=("red", "green"))
    assert hints.lookup_hints(scene, words) == {
        1: "blue top right",
        3: "circle top left",
        5: "none",
    }
    assert hints.letter_hints(question, words) == {2: "red", 4: "green"}
    assert hints.answer_hint(question, 6) == {6: "green"}


def test_the_tokenizer_knows_every_word_and_gives_answers_back_whole(bundled):
    tokenizer = bundled.tokenizer
    unknown = tokenizer.token_id("<unk>")
    for prompt in demo_files.EXAMPLE_QUESTIONS:
        assert unknown not in tokenizer.encode(prompt)
    for task in ("short", "lists"):
        for sample in demo_samples(200, 7, task=task):
            assert unknown not in tokenizer.encode(sample.request.prompt)
            assert tokenizer.decode(tokenizer.encode(sample.answers[0])) == sample.answers[0]


def test_evaluate_reports_the_three_tasks_apart(cli, tmp_path):
    table, figure, records = (tmp_path / name for name in ("t.csv", "f.svg", "r.jsonl"))
    command = ("evaluate", "--model", "demo", "--device", "cpu", "--limit", 2, "--output", records)
    command += ("--policy", "lown", "--policy", "baseline,steps=1")
    status, out, _ = cli(*command, "--csv", table, "--figure", figure)
    assert status == 0 and out.count("| setting") == 3 and "On lists in JSON:" in out
    assert ">lists in JSON<" in figure.read_text()

    written = records.read_bytes()
    figures = json.loads(cli(*command, "--json", "--csv", table)[1])
    lists = json.loads(cli(*command, "--json", "--demo-task", "lists")[1])
    assert records.read_bytes() == written
    assert figures["metric"] == "facts" and lists["other_tasks"] == {}
    assert figures["other_tasks"]["lists in JSON"]["rows"] == lists["rows"]
    in_table = [row["lists in JSON: executed FLOPs"] for row in read_csv(table)]
    assert in_table == [f"{row['relative_flops']:.3f}" for row in lists["rows"]]


def test_scores_notice_each_kind_of_mistake():
    scene = scenes.Scene(TWO_FIGURES, 220)
    right = scene.caption(random.Random(0))
    first = right.partition(".")[0]
    assert (scene.fact_score(right), scenes.grammar_score(right)) == (1, 1)
    assert (
        scene.fact_score(right.replace("red", "green"))
        == scene.fact_score(right.replace("red", "red blue"))
        == 5 / 6
    )
    assert (scene.fact_score(first), scene.fact_score(right + first), scene.fact_score("")) == (
        1 / 2,
        2 / 3,
        0,
    )
    assert (
        scenes.grammar_score(
            first + ". you have see a blue cross and it lies in the top right corner."
        )
        == 1 / 2
    )


def bundled_vocabulary():
    return json.loads((demo_files.CHECKPOINT / "tokenizer.json").read_text())["model"]["vocab"]


def test_training_is_seeded_resumes_and_writes_the_bundled_format(tmp_path, monkeypatch, capsys):
    settings = {"seed": 0, "tower_steps": 2, "language_steps": 3, "scene_count": 4}
    monkeypatch.setattr(optimising, "_STEPS_BETWEEN_SAVES", 1)
    monkeypatch.setattr(train, "STAGES", (train.READING, replace(train.COUNTING, first_step=1)))
    train.train(tmp_path / "one", **settings)

    def stop_at_the_third_step(line, flush):
        if line.startswith("language step 3"):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(optimising, "print", stop_at_the_third_step, raising=False)
        train.train(tmp_path / "two", **settings)
    capsys.readouterr()
    train.train(tmp_path / "two", **settings)
    assert capsys.readouterr().out.startswith("language step 3/3")
    assert (tmp_path / "one/model.safetensors").read_bytes() == (
        tmp_path / "two/model.safetensors"
    ).read_bytes()
    assert export.make_tokenizer().get_vocab() == bundled_vocabulary()
    for name in ("config.json", "tokenizer_config.json"):
        assert (tmp_path / "one" / name).read_text() == (demo_files.CHECKPOINT / name).read_text()
    assert len(lown.load(tmp_path / "one", "cpu").generate("What?", stop=[]).tokens) == 48


def test_training_spares_a_folder_that_holds_another_model(tmp_path, monkeypatch, capsys):
    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setattr("sys.argv", ["train", str(tmp_path), "--scenes=1"])
    with pytest.raises(SystemExit):
        train.main()
    assert "would be overwritten" in capsys.readouterr().err
