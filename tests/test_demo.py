import random
from statistics import fmean

import pytest

import lown
from lown import demo as demo_files
from lown.demo import scenes, train


def test_it_gets_the_facts_right_on_unseen_scenes(demo):
    unseen = [scenes.make_scene("test", 7, index) for index in range(40)]
    results = demo.generate_batch(
        [lown.Request(demo_files.PROMPT, [s.draw()], policy="baseline") for s in unseen]
    )
    assert fmean(s.fact_score(r.text) for s, r in zip(unseen, results, strict=True)) >= 0.95
    assert results[0].cost.visual_tokens >= 256
    assert sum(file.stat().st_size for file in demo_files.CHECKPOINT.iterdir()) <= 5_000_000


def test_scores_notice_each_kind_of_mistake():
    figures = (
        scenes.Figure("red", "circle", "top left", 30, 30, 20),
        scenes.Figure("blue", "cross", "top right", 90, 30, 20),
    )
    scene = scenes.Scene(figures, 220)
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


def test_training_is_seeded_and_writes_the_bundled_format(tmp_path):
    for name in ("one", "two"):
        train.train(tmp_path / name, seed=0, tower_steps=2, language_steps=2, scene_count=16)
    assert (tmp_path / "one/model.safetensors").read_bytes() == (
        tmp_path / "two/model.safetensors"
    ).read_bytes()
    for name in ("config.json", "tokenizer_config.json"):
        assert (tmp_path / "one" / name).read_text() == (demo_files.CHECKPOINT / name).read_text()
    assert len(lown.load(tmp_path / "one", "cpu").generate("What?", stop=[]).tokens) == 48


def test_training_spares_a_folder_that_holds_another_model(tmp_path, monkeypatch, capsys):
    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setattr("sys.argv", ["train", str(tmp_path), "--scenes=1"])
    with pytest.raises(SystemExit):
        train.main()
    assert "would be overwritten" in capsys.readouterr().err
