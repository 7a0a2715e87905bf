import json
import sys
from statistics import fmean

import pytest

import lown
from lown.evaluation import Sample, compare, demo_samples, metrics
from lown.evaluation.scoring import choose_metric, score
from lown.evaluation.table import comparison_cells
from lown.evaluation.variants import Variant
from support.first_demo import FIRST_DEMO
from support.helpers import demo_request, read_jsonl, write_requests

sacrebleu = pytest.importorskip("sacrebleu")
EVALUATE = ("evaluate", "--model", FIRST_DEMO, "--device", "cpu", "--steps", 4, "--json")
ONE_STEP = ["baseline,steps=1"]


def texts(answers):
    return [answer.text for answer in answers]


def test_chrf_is_sacrebleus_with_the_best_of_several_answers():
    answers = ("A dog runs on the grass.", "A red cat sits on a mat.")
    sample = Sample(0, lown.Request(""), answers)
    expected = sacrebleu.sentence_chrf("The red cat sat.", list(answers)).score / 100
    assert 0.2 < expected < 0.8
    assert score("chrf", sample, "The red cat sat.") == pytest.approx(expected)
    assert score("chrf", sample, "") == 0
    assert metrics.METRICS["chrf"]("", "") == 1


def test_without_answers_chrf_compares_with_the_baselines_text(demo):
    comparison = compare(demo, demo_samples(3, steps=12), ONE_STEP, metric="chrf")
    pairs = zip(texts(comparison.answers[0]), texts(comparison.baseline_answers), strict=True)
    expected = fmean(sacrebleu.sentence_chrf(ours, [theirs]).score / 100 for ours, theirs in pairs)
    assert comparison.baseline.score == 1 > expected
    assert comparison.rows[0].score == pytest.approx(expected)


def test_chrf_without_its_library_is_refused_before_the_model_loads(cli, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "sacrebleu.metrics", None)
    metrics.load_chrf.cache_clear()
    data = write_requests(tmp_path, 1)
    status, _, err = cli("evaluate", "--model", "./absent", "--data", data, "--metric", "chrf")
    assert status == 2 and "`chrf` extra" in err


def test_a_function_gets_the_raw_text_and_each_answer_once(demo):
    calls = []

    def answer_length(text, reference):
        calls.append((text, reference))
        return len(reference)

    samples = [Sample(0, demo_request(steps=2), ("No.", "A Cat."))]
    comparison = compare(demo, samples, ["baseline"], metric=answer_length)
    text = comparison.answers[0][0].text
    assert calls == [(text, "No."), (text, "A Cat.")]
    assert (comparison.metric, comparison.rows[0].score) == ("answer_length", 6)


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (lambda text, reference: None, "returned None"),
        (lambda text, reference: "1", "returned '1'"),
        (lambda text, reference: float("nan"), "returned nan"),
        (lambda text, reference: -1, "returned -1"),
        (lambda text, reference: {}[3], "raised KeyError"),
        (lambda text: 1, r"\(text, reference\) raised TypeError"),
    ],
)
def test_a_faulty_function_is_named_and_loses_no_answer(demo, tmp_path, metric, message):
    output = tmp_path / "records.jsonl"
    with pytest.raises(ValueError, match=f"sample 0: the metric <lambda>.*{message}"):
        compare(demo, demo_samples(2, steps=1), metric=metric, output=output)
    assert [record["policy"] for record in read_jsonl(output)] == ["baseline"] * 2


def test_the_command_line_takes_a_function_from_a_file_or_a_module(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    file = tmp_path / "mine.py"
    file.write_text("SHARE = 0.25\ndef quarter(text, reference):\n    return SHARE\n")
    flags = (*EVALUATE, "--demo-task", "captions", "--limit", 1, "--policy", "baseline", "--metric")
    printed = json.loads(cli(*flags, f"{file}:quarter")[1])
    assert (printed["metric"], printed["rows"][0]["score"]) == ("quarter", 0.25)
    assert json.loads(cli(*flags, "operator:eq")[1])["rows"][0]["score"] == 1
    assert "no function named 'half'" in cli(*flags, f"{file}:half")[2]
    assert "absent.py: no such file" in cli(*flags, "absent.py:half")[2]
    assert "did you mean 'chrf'" in cli(*flags, "chrF")[2]
    assert "there is no answer" in cli(*flags, "anls")[2]


def test_an_accent_counts_alike_however_it_is_stored():
    assert score("exact", Sample(0, None, "cafe\u0301"), "Caf\u00e9.") == 1


def test_a_setting_may_hold_a_list():
    options = Variant.parse("lown,draft=9,2,7,cache=prefix").options
    assert options == {"draft": [9, 2, 7], "cache": "prefix"}


@pytest.mark.parametrize(
    ("letter", "texts"),
    [
        ("A", ["A", "(A)", "a.", "A. a cat", "**A**", "A) no dog", "A is right", "It is the cat"]),
        ("B", ["A dog.", "The answer is B.", "Not A. Answer: (B)", "I think B", "It is a dog"]),
        ("B", ["<think>A?</think> B", "B. Vitamin C", "Option B, since a cat is small"]),
        ("C", ["5", "It is 5."]),
        (None, ["", "A bird", "A or B", "The answer is A or B", "A. the cat B. a dog", "D", "5.5"]),
    ],
)
def test_choice_reads_the_letter_that_a_text_picks(letter, texts):
    for text in texts:
        samples = {each: Sample(0, None, each, choices=("the cat", "a dog", "5")) for each in "ABC"}
        picked = [each for each, sample in samples.items() if score("choice", sample, text)]
        assert picked == ([letter] if letter else []), text


PICKING = [
    *("{0}", "({0})", "**{0}**", "{0}: {text}", "{0}. {text}", "It is {text}.", "I think {0} fits"),
    *("The answer is {0} since it is round.", "Option {0} matches the picture.", "Answer: {0}"),
    *("{0} matches the picture.", "{0}\nExplanation: {1} is wrong.", "It is not {1}, but {0}."),
    *("The answer is {0}, and {1} is wrong.", "{1} is wrong. {0} is right.", "I choose {0}."),
    *("答案是{0}", "选项{0}正确", "图中是{text}。"),
    *("答案：{0}。", "我选{0}，不是{1}", "（{wide}）"),  # noqa: RUF001
    *("正解は{0}です", "答えは{wide}です。", "{0}が正しい。{1}は違う。", "これは{text}です"),
]
PICKING_NONE = [
    *("The answer is {0} and {1}", "{0} or {1}", "The answer is not {0}.", "{0} bird flies."),
    *("答案是{0}和{1}", "正解は{0}と{1}です", "{0}. x\n{1}. y"),
]


@pytest.mark.parametrize(
    "choices",
    [
        ("25 °C", "30 °C", "35 °C", "40 °C"),
        ("Vitamin C", "Vitamin A", "Vitamin D", "Vitamin B"),
        ("cat", "black cat", "a dog", "box", "cup", "pen", "hat", "car", "bus", "egg"),
        ("猫", "黑猫", "维生素A", "犬"),
    ],
)
def test_choice_reads_every_letter_alike(choices):
    letters = "ABCDEFGHIJ"[: len(choices)]
    samples = {each: Sample(0, None, each, choices=choices) for each in letters}
    for index, letter in enumerate(letters):
        wide = chr(ord(letter) + 0xFEE0)
        for form in PICKING + PICKING_NONE:
            text = form.format(letter, letters[index - 1], text=choices[index].lower(), wide=wide)
            picked = [each for each in letters if score("choice", samples[each], text)]
            assert picked == ([letter] if form in PICKING else []), text


def test_a_stray_capital_gives_way_to_a_choices_text():
    assert score("choice", Sample(0, None, "A", choices=("25", "30", "35")), "It is 25 °C.") == 1
    vitamins = Sample(0, None, "B", choices=("Vitamin C", "Vitamin A"))
    assert score("choice", vitamins, "It is vitamin A.") == 1


@pytest.mark.parametrize(
    "question", ["What?\nA. ball\nB. box\nPick one.", "What? (A) ball (B) box"]
)
def test_choices_may_stand_in_the_question(question):
    for prompt in (question, [{"role": "user", "content": question}]):
        sample = Sample(0, lown.Request(prompt), "B")
        assert choose_metric([sample], None).name == "choice"
        assert [score("choice", sample, text) for text in ("B: box", "A box.", "ball")] == [1, 1, 0]
    assert choose_metric([Sample(0, lown.Request("Which vitamin?"), "B")], None).name == "exact"


def test_the_table_counts_the_answers_that_pick_no_choice(demo):
    request = demo_request(steps=2)
    (caption,) = texts(compare(demo, [Sample(0, request)], ["baseline"]).answers[0])
    samples = [
        Sample(0, request, "A", choices=("x-ray", "yacht")),
        Sample(1, request, "A", choices=("x-ray", caption)),
        Sample(2, request, "an open question's answer"),
    ]
    header, row = comparison_cells(compare(demo, samples, ["baseline"]))
    assert row[header.index("picked none")] == "1"


def test_choice_is_the_default_with_choices_and_needs_none():
    lettered, open_question = Sample(0, None, "A", choices=("x", "y")), Sample(1, None, "Plan B")
    assert choose_metric([lettered, open_question], None).name == "choice"
    assert [score("choice", open_question, text) for text in ("plan b.", "B")] == [1, 0]
    assert [score("choice", Sample(0, None, "A"), text) for text in ("(A)", "A cat")] == [1, 0]
