"""A resumed evaluation must not take stored answers or times for what they are not."""

import json
import warnings
from dataclasses import replace

import pytest

import lown
from lown.demo import PROMPT
from lown.evaluation import Sample, compare
from support.helpers import read_jsonl, scene, write_jsonl, write_requests

EVALUATE = ("evaluate", "--model", "demo", "--device", "cpu", "--steps", 2)


def in_images(picture):
    return lown.Request(PROMPT, [picture], steps=2)


def in_a_message(picture):
    content = [{"type": "image", "image": picture}, {"type": "text", "text": PROMPT}]
    return lown.Request([{"role": "user", "content": content}], steps=2)


@pytest.mark.parametrize("request_for", [in_images, in_a_message])
def test_samples_that_differ_only_in_the_image_are_refused(demo, tmp_path, request_for):
    output = tmp_path / "records.jsonl"
    first = compare(demo, [Sample(0, request_for(scene(0)))], output=output)
    stored = output.read_bytes()
    again = compare(demo, [Sample(0, request_for(scene(0)))], output=output)
    assert again.answers == first.answers
    with pytest.raises(ValueError, match="sample 0 is about another image"):
        compare(demo, [Sample(0, request_for(scene(1)))], output=output)
    assert output.read_bytes() == stored


def test_a_sample_keeps_its_seed_when_it_moves_and_when_a_setting_names_another(demo, tmp_path):
    output = tmp_path / "records.jsonl"
    samples = [Sample(name, replace(in_images(scene(0)), temperature=1)) for name in "ab"]
    compare(demo, samples, ["lown,seed=5", "lown"], output=output)
    write_jsonl(output, sorted(read_jsonl(output), key=lambda record: record["seed"] != 5))
    stored = output.read_bytes()
    compare(demo, samples[::-1], ["lown", "lown,seed=5"], output=output)
    assert output.read_bytes() == stored


def test_a_sample_that_cannot_be_read_is_left_out_of_every_row_and_counted(cli, tmp_path):
    data = write_requests(tmp_path, 5)
    scene(1).save(tmp_path / "1.png", "JPEG")
    whole = (tmp_path / "1.png").read_bytes()
    (tmp_path / "1.png").write_bytes(whole[:-200])  # its header is whole
    flags = (*EVALUATE[1:], "--data", data, "--policy", "lown", "--output", tmp_path / "a.jsonl")
    status, out, err = cli("tune", *flags)
    assert status == 0 and "left out of every row: 1." in out and "4 samples are too few" in out
    assert "1 of 5 samples are left out" in err and "line 2" in err
    printed = json.loads(cli("evaluate", *flags, "--json")[1])
    assert (printed["samples"], list(printed["left_out"])) == (4, ["1"])
    assert "1 of 5 samples" in cli("measure", "dependence", *flags[:-4])[2]
    (tmp_path / "1.png").write_bytes(whole)
    assert json.loads(cli("evaluate", *flags, "--json")[1])["samples"] == 5
    assert len(read_jsonl(tmp_path / "a.jsonl")) == 10


def test_an_output_may_not_overwrite_a_picture(cli, tmp_path):
    data = write_requests(tmp_path, 1)
    status, _, err = cli(*EVALUATE, "--data", data, "--csv", tmp_path / "0.png")
    assert status == 2 and "would be overwritten" in err


@pytest.mark.parametrize(
    ("change", "message"),
    [(("--batch-size", 1), "batch_size was 8, now 1"), (("--backend", "reference"), "backend was")],
)
def test_unlike_times_are_not_divided(cli, tmp_path, change, message):
    flags = (
        *EVALUATE,
        "--demo-task",
        "captions",
        "--limit",
        1,
        "--output",
        tmp_path / "records.jsonl",
        "--policy",
        "lown",
    )
    assert "warning" not in cli(*flags)[2]
    status, out, err = cli(*flags, "--policy", "routing", *change, "--json")
    earlier, later = json.loads(out)["rows"]
    assert status == 0 and message in err
    assert earlier["relative_time"] > 0 and later["relative_time"] is None
    assert "| - " in cli(*flags, "--policy", "routing")[1]


def test_the_peak_memory_is_that_of_the_run_that_decoded(cli, tmp_path):
    output = tmp_path / "records.jsonl"
    flags = (*EVALUATE, "--demo-task", "captions", "--limit", 1, "--output", output)
    ballast = b"x" * 100_000_000
    assert len(ballast) < json.loads(cli(*flags, "--json")[1])["peak_memory_bytes"] < 100e9
    first, second = read_jsonl(output)
    write_jsonl(output, [first | {"peak_memory_bytes": 10**9}, second | {"peak_memory_bytes": 3e9}])
    assert "The peak memory was 3.00 GB (cpu)" in cli(*flags)[1]


def test_data_without_any_image_gets_a_loud_warning(cli, demo, tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", [{"prompt": PROMPT, "_picture": "0.png"}])
    assert "NO SAMPLE HAS AN IMAGE" in cli(*EVALUATE, "--data", data)[2]
    assert (
        "NO SAMPLE HAS AN IMAGE" in cli("measure", "reliability", *EVALUATE[1:], "--data", data)[2]
    )
    with_image = in_images(scene(0))
    samples = [Sample(0, with_image), Sample(1, replace(with_image, images=None))]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        compare(demo, samples)
