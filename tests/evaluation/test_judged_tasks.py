"""The harness's own judged tasks, which give a plausible score when their judge fails."""

import importlib.util
import json

import pytest

from lown.demo import PROMPT
from support.helpers import scene
from support.stand_ins import serving_judge, write_data_set

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("lmms_eval"), reason="needs lmms-eval")


@pytest.fixture
def judge(tmp_path, monkeypatch, few_tasks):
    monkeypatch.chdir(tmp_path)
    with serving_judge() as judge:
        for name, value in {
            "HF_HUB_OFFLINE": "1",
            "HF_HOME": str(tmp_path / "cache"),
            "API_TYPE": "openai",
            "OPENAI_API_KEY": "mock",
            "OPENAI_API_URL": judge.url,
            "no_proxy": "127.0.0.1",
        }.items():
            monkeypatch.setenv(name, value)
        yield judge


def scores(tmp_path):
    return json.loads((tmp_path / "out" / "summary.json").read_text())["rows"][0]["scores"]


def test_mmbench_is_never_scored_with_random_letters(judge, cli, tmp_path):
    shared = dict.fromkeys(("hint", "source", "split", "category", "L2-category"), "nan")
    choices = {"A": "one", "B": "two", "C": "nan", "D": "nan"}
    rows = [
        {"index": i, "image": scene(i), "question": PROMPT, "answer": answer, **choices, **shared}
        for i, answer in enumerate("BBBA")
    ]
    write_data_set(tmp_path / "lmms-lab-encoder" / "MMBench", {"dev": rows}, "en")
    flags = ("reproduce", "--model", "demo", "--tasks", "mmbench_en_dev", "--output", "out")
    status, _, err = cli(*flags)
    assert status == 2 and "the judge gave no answer" in err, err

    judge.reply = "B"
    status, _, err = cli(*flags, "--stage", "score")
    assert status == 0 and scores(tmp_path) == [75, 75], err


@pytest.mark.slow
def test_llava_bench_is_never_scored_with_missing_marks(judge, cli, tmp_path):
    row = {"image": scene(0), "question": PROMPT, "gpt_answer": "", "category": "detail"}
    write_data_set(tmp_path / "lmms-lab-encoder" / "llava-bench-in-the-wild", {"train": [row]})
    flags = ("reproduce", "--model", "demo", "--tasks", "llava_in_the_wild", "--output", "out")
    judge.reply = "I cannot rate these."
    status, _, err = cli(*flags)
    assert status == 2 and "the judge gave no marks" in err, err

    judge.reply = "8 2"
    status, _, err = cli(*flags, "--stage", "score")
    assert status == 0 and scores(tmp_path) == [25, 25], err
