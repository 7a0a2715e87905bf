"""The real lmms-eval, on a task of local files."""

import importlib.util
import json
import re

import pytest

import lown
from lown.demo import PROMPT
from lown.evaluation.harness import paper
from lown.evaluation.harness.paper_table import Outcome, table_cells
from lown.evaluation.harness.presets import find_preset
from lown.evaluation.harness.questions import TaskQuestion
from lown.evaluation.harness.reproduction import Reproduction
from lown.models.llada import CHAT
from lown.text.chat import make_turns
from support.first_demo import FIRST_DEMO
from support.helpers import read_jsonl, scene, torchrun, write_jsonl

needs_harness = pytest.mark.skipif(
    not importlib.util.find_spec("lmms_eval"), reason="needs lmms-eval"
)
TASK = """
task: scenes
dataset_path: json
dataset_kwargs:
  data_files:
    test: {folder}/documents.jsonl
test_split: test
output_type: generate_until
doc_to_visual: !function scenes.visuals
doc_to_text: "{{{{prompt}}}}"
doc_to_target: answer
generation_kwargs:
  max_new_tokens: 16
  do_sample: false
metric_list:
  - metric: exact_match
    aggregation: mean
    higher_is_better: true
"""
HELPER = """
from PIL import Image
def visuals(doc):
    return [Image.open(doc["file"]) if doc["file"].endswith(".png") else doc["file"]]
"""


@pytest.fixture
def task(tmp_path, cli, monkeypatch, few_tasks):
    """Four pictures and a clip. Three of the five expected answers are `lown generate`'s own."""
    clips = pytest.importorskip("support.clips", reason="needs PyAV")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    files = [tmp_path / f"{index}.png" for index in range(4)]
    for index, file in enumerate(files):
        scene(index).save(file)
    requests = [{"prompt": PROMPT, "image": str(file)} for file in files]
    files.append(clips.write_clip(tmp_path / "clip.mp4", 3))
    write_jsonl(tmp_path / "requests.jsonl", [*requests, {"prompt": PROMPT, "video": "clip.mp4"}])
    cli(
        "generate",
        "--model",
        FIRST_DEMO,
        "--gen-length",
        16,
        "--input",
        tmp_path / "requests.jsonl",
        "--output",
        tmp_path / "answers.jsonl",
    )
    answers = sorted(read_jsonl(tmp_path / "answers.jsonl"), key=lambda record: record["id"])
    documents = [
        {"prompt": PROMPT, "file": str(file), "answer": r["text"] if r["id"] > 1 else "no"}
        for file, r in zip(files, answers, strict=True)
    ]
    write_jsonl(tmp_path / "documents.jsonl", documents)
    (tmp_path / "scenes.yaml").write_text(TASK.format(folder=tmp_path))
    (tmp_path / "scenes.py").write_text(HELPER)
    return answers


def same_as_generate(path, answers):
    records = sorted(read_jsonl(path), key=lambda record: record["doc_id"])
    assert [(r["text"], r["cost"]["executed_flops"]) for r in records] == [
        (r["text"], r["cost"]["executed_flops"]) for r in answers
    ]


@needs_harness
@pytest.mark.slow
def test_two_processes_of_which_one_may_have_every_answer_cached(task, tmp_path, monkeypatch):
    # The harness's cache is void after a commit to any repository that it is installed in.
    monkeypatch.setenv("GIT_DIR", str(tmp_path))
    records = tmp_path / "records.jsonl"
    arguments = f"pretrained={FIRST_DEMO},records={records},seed=None"
    flags = ("--tasks", "scenes", "--include_path", tmp_path, "--batch_size", 2)
    flags += ("--output_path", tmp_path / "out", "--use_cache", tmp_path / "responses")

    def run():
        done = torchrun("lmms_eval", "--model", "lown", "--model_args", arguments, *flags)
        return done.returncode, done.stdout + done.stderr, list(tmp_path.rglob("*results.json"))

    # The second process has the fourth document.
    (tmp_path / "3.png").rename(tmp_path / "away.png")
    status, log, results = run()
    assert status != 0 and "1 sample failed" in log and not results, log
    failed = {record["doc_id"]: "error" in record for record in read_jsonl(records)}
    assert failed == {doc_id: doc_id == 3 for doc_id in range(5)}

    (tmp_path / "away.png").rename(tmp_path / "3.png")
    status, log, results = run()
    assert status == 0 and results and "skipping model inference" in log, log
    scores = json.loads(results[0].read_text())["results"]["scenes"]
    assert scores["exact_match,none"] == pytest.approx(0.6)
    same_as_generate(records, task)
    assert list(tmp_path.glob("records.jsonl*")) == [records]


@needs_harness
@pytest.mark.slow
def test_reproduce_decodes_then_scores_without_the_model(task, tmp_path, cli, demo_copy):
    out = tmp_path / "out"
    flags = (
        "reproduce",
        "--model",
        demo_copy,
        "--tasks",
        "scenes",
        "--include-path",
        tmp_path,
        "--output",
        out,
    )
    assert "run --stage decode first" in cli(*flags, "--stage", "score")[2]
    status, _, err = cli(*flags, "--stage", "decode", "--caparena-images", tmp_path, "--limit", 4)
    assert status == 0, err
    same_as_generate(out / "scenes.lown.jsonl", task[:4])
    assert list(json.loads((out / "caparena.lown.captions.json").read_text())) == [
        f"{i}.png" for i in range(4)
    ]

    (demo_copy / "model.safetensors").unlink()
    status, table, err = cli(*flags, "--stage", "score", "--limit", 4)
    assert status == 0, err
    assert re.search(r"\| scenes +\| \d\.\d\d +\| 0\.50 +\| 0\.\d+ +\| - ", table)
    # The fifth document needs the model, whose failure to load the harness would hide.
    status, _, err = cli(*flags, "--stage", "decode")
    assert status == 2 and "lmms-eval failed" in err and "model.safetensors" in err


@needs_harness
def test_a_missing_judge_is_refused(cli, tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    status, _, err = cli("reproduce", "--output", tmp_path)
    assert status == 2 and "MathVista, MMBench, LLaVA-Bench need a judge" in err


@needs_harness
def test_only_a_limited_run_may_lack_a_part_of_mme(tmp_path, monkeypatch):
    results = {"mme": {"mme_cognition_score,none": 150.0}}
    monkeypatch.setattr(Reproduction, "_run_harness", lambda *_, **__: results)
    for policy in ("baseline", "lown"):
        (tmp_path / f"mme.{policy}.jsonl").touch()
    mme = [benchmark for benchmark in paper.TABLE_1 if benchmark.task == "mme"]
    (outcome,) = Reproduction("demo", tmp_path, {}, 1, limit=2).run(mme, "score", {})
    assert outcome.scores == [150, 150]
    with pytest.raises(ValueError, match="no usable mme_perception_score"):
        Reproduction("demo", tmp_path, {}, 1).run(mme, "score", {})


def test_the_published_rows_average_to_the_papers_headline():
    outcomes = [Outcome(b, list(b.published[:2]), b.published[2]) for b in paper.TABLE_1]
    _, _, share, flops, *published = table_cells(outcomes)[-1]
    assert round(float(share), 1) == 99.6 and float(flops) == pytest.approx(0.353, abs=0.0011)
    assert published[1:] == [share, flops]


def test_presets():
    assert all(find_preset("paper", benchmark.task) for benchmark in paper.TABLE_1)
    assert [find_preset(name, "mmbench_en_dev").steps for name in ("paper", "llada-v")] == [16, 2]
    assert find_preset("paper", "mmerealworld") is None
    generic = {"max_new_tokens": 999, "until": ["ASSISTANT"], "temperature": 0.2}
    question = TaskQuestion.read(
        "Why?", generic, find_preset("paper", "docvqa_val"), {"policy": "baseline"}
    )
    assert question.request([], " /{}") == lown.Request(
        "Why? /no_think", [], gen_length=32, steps=16, policy="baseline", accept="all"
    )
    assert question.answer(" A cat.") == "A cat"
    assert (
        TaskQuestion.read("", {}, find_preset("paper", "mlvu_test"), {}).answer(
            "<think>A</think> B"
        )
        == "B"
    )


def test_the_harnesss_conventions():
    assert TaskQuestion.read("", {"until": ["\n\n"]}, None, {}).answer("a\n\nb") == "a\n\nb"
    assert TaskQuestion.read("", {"until": ["\n"], "steps": 4.0}, None, {}).answer("a\nb") == "a"
    with pytest.raises(ValueError, match="did you mean 'steps'"):
        TaskQuestion.read("", {"stpes": 2}, None, {})
    for context, parts in [
        ("<image> <image>\nWhich?", ["", None, " ", None, "\nWhich?"]),
        ("Is <image> <image>?", ["Is ", None, " ", None, "?"]),
    ]:
        request = TaskQuestion.read(context, {}, None, {}).request([scene(0), scene(1)], None)
        assert make_turns(request.prompt, 2, CHAT)[1].parts == parts
