import json
import re
from collections import Counter
from dataclasses import replace
from html.parser import HTMLParser

import pytest

import lown
from lown.evaluation import Sample, certificate_reliability, compare, demo_samples, image_dependence
from lown.evaluation.report import render_report
from lown.evaluation.scoring import score, share_of_baseline
from support.first_demo import FIRST_DEMO
from support.helpers import (
    answer,
    demo_request,
    read_jsonl,
    steps_of,
    write_jsonl,
    write_requests,
)

EVALUATE = ("evaluate", "--model", FIRST_DEMO, "--device", "cpu", "--json")
ON_SCENES = (*EVALUATE, "--demo-task", "captions")


def rows_of(out):
    return [
        {name: value for name, value in row.items() if name != "relative_time"}
        for row in json.loads(out)["rows"]
    ]


@pytest.mark.parametrize(
    ("metric", "text", "answers", "expected"),
    [
        ("exact", " A  Cat.", ("dog", "a cat"), 1),
        ("exact", "cats", ("cat",), 0),
        ("exact", "42", ("42.0",), 1),
        ("exact", "420", ("42",), 0),
        ("relaxed", "104.9", ("100",), 1),
        ("relaxed", "106", ("100",), 0),
        ("relaxed", "50%", ("0.5",), 1),
        ("relaxed", "0.01", ("0",), 0),
        ("anls", "kitten", ("sitting",), 4 / 7),
        ("anls", "abcd", ("abxy",), 0),
    ],
)
def test_metrics(metric, text, answers, expected):
    assert score(metric, Sample(0, lown.Request(""), answers), text) == pytest.approx(expected)


def test_the_interval_is_paired():
    baseline = [0.0, 1.0] * 100
    assert share_of_baseline([s / 2 for s in baseline], baseline, 0) == (0.5, (0.5, 0.5))
    share, (low, high) = share_of_baseline(baseline[::-1], baseline, 0)
    assert share == 1 and 0.7 < low < 0.8 and 1.25 < high < 1.4
    assert share_of_baseline([1.0], [0.0], 0) == (None, None)


def test_rows_come_in_order_and_divide_by_what_the_baseline_spent(cli, demo):
    policies = ["lown", "baseline,steps=T/4", "random", "baseline"]
    status, out, _ = cli(
        *ON_SCENES, "--limit", 4, "--seed", 2, *(f"--policy={policy}" for policy in policies)
    )
    rows, samples = rows_of(out), demo_samples(4, seed=2)
    ours, baseline = (
        [answer(demo, replace(s.request, policy=p)) for s in samples] for p in ("lown", "baseline")
    )
    assert status == 0 and [row["policy"] for row in rows] == policies

    def ratio(name):
        return sum(getattr(r.cost, name) for r in ours) / sum(
            getattr(r.cost, name) for r in baseline
        )

    assert rows[0]["relative_flops"] == pytest.approx(ratio("executed_flops"))
    assert rows[0]["score"] == pytest.approx(
        sum(s.scene.fact_score(r.text) for s, r in zip(samples, ours, strict=True)) / 4
    )
    assert rows[2]["resolved_policy"] == f"random:{ratio('full_forwards'):.4f}"
    assert (
        rows[1]["full_forwards"] <= 12
        and rows[3]["relative_flops"] == rows[3]["share_of_baseline"] == 1
    )


def test_a_shared_cache_flag_leaves_the_reference_plain(cli):
    (row,) = rows_of(cli(*ON_SCENES, "--limit", 1, "--policy", "baseline", "--cache", "prefix")[1])
    assert row["relative_flops"] < 0.5


def test_data_with_answers_and_without(cli, demo, tmp_path):
    path = write_requests(tmp_path, 2, steps=8)
    flags = (*EVALUATE, "--data", path, "--policy", "baseline", "--policy", "baseline,gen_length=8")
    _, out, _ = cli(*flags)
    assert json.loads(out)["metric"] == "agreement" and [row["score"] for row in rows_of(out)] == [
        1,
        0,
    ]

    first, second = read_jsonl(path)
    first["answer"] = answer(demo, demo_request(0, steps=8, policy="baseline")).text
    write_jsonl(path, [first, second])
    assert "line 2: there is no answer" in cli(*flags)[2]
    write_jsonl(path, [first, second | {"answer": 3}])
    assert rows_of(cli(*flags)[1])[0]["score"] == 0.5
    write_jsonl(path, [first, second | {"answer": 3, "image": "absent.png"}])
    assert re.search(r"line 2.*absent\.png", cli(*flags)[2])


def views_along(model, request, result):
    """Both views' tokens before each step, each from a one-step decode of that state."""
    state = [model.mask_id] * (request.gen_length or model.parts.gen_length)
    for step in result.trace:
        full, text = (
            answer(model, replace(request, draft=state, steps=1, stop=[], policy=policy)).tokens
            for policy in ("baseline", "random:0")
        )
        yield step, full, text
        for position, token in zip(step.positions, step.tokens, strict=True):
            state[position] = token


def uncharged(measured, plain):
    return (steps_of(measured), replace(measured.cost, seconds=0)) == (
        steps_of(plain),
        replace(plain.cost, seconds=0),
    )


@pytest.mark.parametrize("options", [{}, {"block_length": 16, "prefix_lm": True}])
def test_image_dependence(demo, options):
    request = demo_request(1, steps=24, policy="baseline", **options)
    measured, plain = image_dependence(demo, [request]), answer(demo, request)
    assert uncharged(measured.results[0], plain)
    dependent = 0
    for row, (step, full, text) in zip(
        measured.disagreement,
        views_along(demo, replace(request, block_length=None), plain),
        strict=True,
    ):
        assert all(share in (None, full[p] != text[p]) for p, share in enumerate(row))
        assert all(row[p] is not None for p in step.positions)
        dependent += any(full[p] != text[p] for p in step.positions)
    assert 0 < dependent == measured.dependent_steps < measured.steps == len(plain.trace)


def test_certificate_reliability(demo):
    # This is one of the few scenes with an overturned token, and only under the paper's rule.
    model, request = demo, demo_request(6, accept="all")
    measured, plain = certificate_reliability(model, [request]), answer(model, request)
    assert uncharged(measured.results[0], plain)
    certified, overturned = Counter(), Counter()
    for step, full, _ in views_along(model, request, plain):
        if step.route == "text":
            certified[step.anchor_age] += len(step.tokens)
            overturned[step.anchor_age] += sum(
                full[p] != t for p, t in zip(step.positions, step.tokens, strict=True)
            )
    assert (measured.certified, measured.overturned) == (dict(certified), dict(overturned))
    assert 0 < measured.share < 1


def test_tokens_that_pass_alone_may_fail_one_after_another(demo):
    request = demo_request(0, accept="all")
    measured = certificate_reliability(demo, [request])
    state = [demo.mask_id] * demo.parts.gen_length
    failures, failed_steps = Counter(), []
    for step in answer(demo, request).trace:
        written = zip(step.confidences, step.positions, step.tokens, strict=True)
        failed = 0
        for _, position, token in sorted(written, key=lambda entry: -entry[0]):
            if step.route == "text":
                one_step = replace(request, draft=state, steps=1, stop=[], policy="baseline")
                failed += answer(demo, one_step).tokens[position] != token
            state[position] = token
        if step.route == "text":
            failures[step.anchor_age] += failed
            failed_steps.append(failed > 0)
    assert measured.overturned_in_sequence == dict(failures)
    assert measured.share_of_steps == sum(failed_steps) / len(failed_steps)
    assert measured.share == 0 < measured.share_in_sequence


def test_measuring_from_the_command_line(cli):
    flags = ("--model", "demo", "--limit", 1, "--steps", 12)
    assert "steps depend on the image" in cli("measure", "dependence", *flags)[1]
    assert json.loads(cli("measure", "reliability", *flags, "--json")[1])["by_age"][0]["age"] == 1
    assert "certified steps have a token that fails" in cli("measure", "reliability", *flags)[1]
    assert "exact forwards" in cli("measure", "dependence", *flags, "--cache", "dual")[2]


def test_the_report_is_self_contained_and_text_stays_text(demo):
    attack = '<script>alert(1)</script><img src="x">'
    sample = Sample(attack, replace(demo_request(steps=12), prompt=attack), (attack,))
    tags, text = [], []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append((tag, dict(attributes)))

        def handle_data(self, data):
            text.append(data)

    Reader().feed(
        render_report(demo, compare(demo, [sample], ["lown", f"baseline,suffix={attack}"]))
    )
    names = [tag for tag, _ in tags]
    assert names.count("svg") == 2 and "mark" in names and not {"script", "link"} & set(names)
    assert [a["src"][:10] for _, a in tags if "src" in a] == ["data:image"]
    assert attack in text
