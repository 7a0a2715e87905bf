"""The plugin in this process, on requests shaped as those of lmms-eval's own tasks."""

import re
import shutil
import sys
import weakref
from pathlib import Path

import pytest
from PIL import Image

import lown
from lown.demo import PROMPT
from lown.evaluation.harness.output import last_error
from lown.evaluation.harness.presets import PRESETS, find_preset
from lown.evaluation.harness.questions import TaskQuestion
from support.byte_tokenizer import write_bare_vocabulary, write_byte_tokenizer
from support.checkpoints import write_tiny
from support.first_demo import FIRST_DEMO
from support.helpers import read_jsonl, scene, write_jsonl
from support.stand_ins import ask_plugin
from support.stored_records import STORED

plugin = pytest.importorskip("lown.evaluation.harness.plugin", reason="needs lmms-eval")


def ask(documents, gen_kwargs, repeats=1, task="scenes", prompt=PROMPT, **model_args):
    """A document is its list of images."""
    model = plugin.LownModel(**{"pretrained": str(FIRST_DEMO), "device": "cpu", **model_args})
    questions = {doc_id: (prompt, images) for doc_id, images in enumerate(documents)}
    return ask_plugin(model, questions, gen_kwargs, task, repeats)


@pytest.mark.parametrize("release", ["49acc08", "677a586", "1da96d3"])
def test_records_of_each_release_resume_whole_under_the_papers_rule(tmp_path, release):
    stored = STORED / f"lmms-eval.{release}.jsonl"
    records = shutil.copy(stored, tmp_path)
    asked = (
        [[Image.open(STORED / "scene.png")]],
        {"max_new_tokens": 8, "temperature": 1, "top_p": 0.9},
    )
    with pytest.raises(ValueError, match="accept=all in Python or in lmms-eval's --model_args"):
        ask(*asked, prompt="What?", records=records, steps=2)
    answers = ask(*asked, prompt="What?", records=records, steps=2, accept="all")
    assert answers == [record["text"] for record in read_jsonl(stored)]
    assert Path(records).read_bytes() == stored.read_bytes()


def test_older_records_of_the_papers_preset_resume_as_they_are(tmp_path):
    stored = STORED / "lmms-eval-paper.1da96d3.jsonl"
    records = shutil.copy(stored, tmp_path)
    arguments = {"prompt": "What?", "records": records, "task": "gqa", "policy": "lown"}
    for as_reproduce_does in ({}, {"accept": "all"}):
        ask(
            [[Image.open(STORED / "scene.png")]],
            {},
            preset="paper",
            **arguments,
            **as_reproduce_does,
        )
        assert Path(records).read_bytes() == stored.read_bytes()


def test_a_higher_ceiling_redoes_the_answers_that_were_cut(tmp_path):
    arguments = {"records": tmp_path / "records.jsonl"}
    (cut,) = ask([[scene(0)]], {"max_new_tokens": 4}, max_tokens=6, **arguments)
    assert len(cut.split()) == 6
    assert ask([[scene(0)]], {"max_new_tokens": 4}, max_tokens=99, **arguments) == ask(
        [[scene(0)]], {}
    )
    assert len(read_jsonl(arguments["records"])) == 1


def test_a_device_that_chooses_another_dtype_may_judge_but_not_add_answers(tmp_path):
    records = tmp_path / "records.jsonl"
    answers = ask([[scene(0)]], {"max_new_tokens": 4}, records=records)
    write_jsonl(records, [record | {"dtype": "torch.float16"} for record in read_jsonl(records)])
    assert ask([[scene(0)]], {"max_new_tokens": 4}, records=records) == answers
    with pytest.raises(ValueError, match=r"dtype was torch\.float16"):
        ask([[scene(0)], [scene(1)]], {"max_new_tokens": 4}, records=records)


def test_clean_frees_the_model():
    model = plugin.LownModel("demo", device="cpu")
    model.clean()
    ask_plugin(model, {0: (PROMPT, [scene(0)])}, {"max_new_tokens": 4})
    loaded = weakref.ref(model._model.parts.transformer)
    model.clean()
    assert loaded() is None


def test_samples_that_fail_fail_the_run_and_the_others_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    documents = [[scene(0)] * 70, [scene(0)], [scene(1), "clip.mp4"], [scene(1)]]
    with pytest.raises(ValueError, match="2 samples failed") as raised:
        ask(documents, {"max_new_tokens": 4})
    records = Path(re.search(r"records=(\S+)", str(raised.value))[1])
    kept = [record for record in read_jsonl(records) if "error" not in record]
    documents[0] = documents[2] = [scene(2)]
    assert all(ask(documents, {"max_new_tokens": 4}, records=records))
    assert len(kept) == 2 and read_jsonl(records)[:2] == kept
    ask(documents[:1], {"max_new_tokens": 4})
    assert list(tmp_path.glob("lown-*")) == [records.parent]


def test_the_harnesss_command_exits_with_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "lmms_eval.__main__", plugin)
    with pytest.raises(SystemExit) as raised:
        ask([[scene(0)] * 70], {})
    assert last_error(raised.value.code).startswith("1 sample failed")


def test_with_allow_errors_a_sample_that_fails_gets_an_empty_answer(tmp_path, capsys, demo_copy):
    documents = [[scene(0)], [scene(0)] * 70, [scene(1), "clip.mp4"], [scene(1)]]
    arguments = {"records": tmp_path / "records.jsonl", "pretrained": demo_copy, "batch_size": 2}
    arguments["allow_errors"] = "true"
    for retry_errors in (True, True, False):
        if not retry_errors:
            (demo_copy / "model.safetensors").unlink()
        answers = ask(documents, {"max_new_tokens": 8}, retry_errors=retry_errors, **arguments)
        assert [bool(answer) for answer in answers] == [True, False, False, True]
        assert "2 samples failed" in capsys.readouterr().err
        errors = {r["id"]: r.get("error") for r in read_jsonl(arguments["records"])}
        assert len(errors) == 4 and "fewer images" in errors["scenes/1"]


def test_a_tasks_settings_are_honoured_or_named_once(capsys):
    documents = [[scene(0)], [scene(1)]]
    whole = ask(documents, {"repetition_penalty": 1.0, "num_beams": 1, "top_p": 1.0})
    assert "do not apply" not in capsys.readouterr().err
    generic = {"stop_sequences": [" a "], "repetition_penalty": 1.2, "skip_special_tokens": False}
    assert ask(documents, generic) == [text.partition(" a ")[0] for text in whole] != whole
    notes = capsys.readouterr().err
    assert notes.count("repetition_penalty=1.2, skip_special_tokens=False") == 1


def test_a_tasks_top_p_applies_when_it_samples(tmp_path):
    gen_kwargs = {"max_new_tokens": 2, "temperature": 1, "top_p": 0.9}
    ask([[]], gen_kwargs, records=tmp_path / "records.jsonl")
    with pytest.raises(ValueError, match="has changed"):
        ask([[]], gen_kwargs | {"top_p": 0.5}, records=tmp_path / "records.jsonl")
    sampled = TaskQuestion.read("Why?", {"temperature": 1, "top_p": 0.9}, None, {})
    assert sampled.options == {"temperature": 1.0, "top_p": 0.9}
    greedy = TaskQuestion.read("Why?", {"top_k": 1}, None, {})
    assert "top_k" not in greedy.options and greedy.ignored == ("top_k=1",)


@pytest.mark.parametrize(
    ("gen_kwargs", "message"),
    [
        ({"max_new_tokens": 16384}, "scenes: .*16384 tokens.*preset, or gen_length"),
        ({"max_new_tokens": 16, "block_length": 5}, "must divide"),
    ],
)
def test_bad_settings_are_refused_before_the_model_loads(gen_kwargs, message):
    with pytest.raises(ValueError, match=message):
        ask([[]], gen_kwargs, pretrained="/no/such/model")


def test_gen_length_replaces_a_tasks_length():
    assert ask([[scene(0)]], {"max_new_tokens": 16384}, gen_length=8)[0]


@pytest.mark.parametrize("seed", [None, 5])
def test_each_repeat_has_its_own_seed_and_resumes(tmp_path, seed):
    arguments = {"repeats": 4, "records": tmp_path / "records.jsonl", "seed": seed}
    gen_kwargs = {"temperature": 2, "do_sample": True, "max_new_tokens": 12}
    answers = ask([[scene(0)]], gen_kwargs, **arguments)
    assert len(set(answers)) == 4
    assert ask([[scene(0)]], gen_kwargs, **arguments) == answers
    assert len({record["seed"] for record in read_jsonl(arguments["records"])}) == 4


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_covers_only_the_tasks_that_it_means(name):
    for task in ("mme_cot_reason", "mme_sci", "chartqa_reasoning", "mmmu_pro_vision_cot"):
        assert find_preset(name, task) is None
    assert find_preset(name, "mmbench_en_dev") is find_preset(name, "mmbench_of_my_own") is not None


def test_dream_vls_preset_asks_as_its_own_evaluation_does():
    preset = find_preset("dream-vl", "mmmu_val")
    question = TaskQuestion.read("Is <image> <image>?", {"until": ["Q:"]}, preset, {})
    request = question.request(["a.png", "b.png"], None)
    assert (request.prompt, request.images) == ("Is  ?", ["a.png"])
    assert (request.gen_length, request.steps, request.min_pixels) == (3, 1, 200704)
    assert question.answer("Yes.Q: No") == "Yes."


@pytest.mark.parametrize("family", ["dream-vl", "mmada"])
def test_a_family_runs_under_its_own_preset(tmp_path, family):
    folder = write_tiny(family, tmp_path / family)
    if family == "dream-vl":
        write_bare_vocabulary(folder)
        loading = {}
    else:
        write_byte_tokenizer(folder, size=126349)
        loading = {"image_tokenizer": folder / "image_tokenizer"}
    arguments = {"pretrained": folder, "preset": family, "records": tmp_path / "records.jsonl"}
    ask([[scene(0), scene(1)]], {"max_new_tokens": 999}, task="mmmu_val", **arguments, **loading)
    (record,) = read_jsonl(arguments["records"])
    options = find_preset(family, "mmmu_val").options
    expected = lown.load(folder, "cpu", **loading).generate(PROMPT, [scene(0)], **options)
    assert (record["tokens"], record["options"]) == (expected.tokens, options)
