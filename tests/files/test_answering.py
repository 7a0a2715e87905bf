import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lown.evaluation import compare, demo_samples
from lown.files.records import read_records
from support.first_demo import FIRST_DEMO
from support.helpers import (
    answer,
    demo_request,
    read_jsonl,
    write_jsonl,
    write_requests,
)
from support.stored_records import STORED, read_csv


def command(folder, *extra):
    files = ("--input", folder / "requests.jsonl", "--output", folder / "answers.jsonl")
    return ("generate", "--model", FIRST_DEMO, "--device", "cpu", "--steps", 8, *files, *extra)


def texts(folder):
    return sorted((record["id"], record["text"]) for record in read_jsonl(folder / "answers.jsonl"))


def expected(demo, count):
    return [(index, answer(demo, demo_request(index, steps=8)).text) for index in range(count)]


def test_bad_requests_get_records_and_are_tried_again(cli, demo, tmp_path):
    requests = write_requests(tmp_path, 4)
    (tmp_path / "1.png").rename(tmp_path / "away.png")
    clean = requests.read_text()
    requests.write_text(clean + "not json\n")
    status, out, err = cli(*command(tmp_path, "--csv", tmp_path / "a.csv"))
    records = {record["id"]: record for record in read_jsonl(tmp_path / "answers.jsonl")}
    assert (status, out) == (1, "") and "5/5" in err and "2 failed" in err
    assert (
        "line 2" in records[1]["error"]
        and "1.png" in records[1]["error"]
        and "line 5" in records[4]["error"]
    )
    assert all(record["format_version"] == 2 for record in records.values())
    assert len((tmp_path / "a.csv").read_text().splitlines()) == 6

    (tmp_path / "away.png").rename(tmp_path / "1.png")
    requests.write_text(clean)
    assert cli(*command(tmp_path))[0] == 0
    assert texts(tmp_path) == expected(demo, 4)
    assert records[0] in read_jsonl(tmp_path / "answers.jsonl")  # to the microsecond: not redone


@pytest.mark.parametrize("kept", [1, 10, 500, -1])
def test_a_record_cut_mid_write(cli, demo, tmp_path, kept):
    write_requests(tmp_path, 3)
    cli(*command(tmp_path))
    first, second, _ = (tmp_path / "answers.jsonl").read_bytes().splitlines(keepends=True)
    (tmp_path / "answers.jsonl").write_bytes(first + second[:kept])
    assert cli(*command(tmp_path))[0] == 0
    assert texts(tmp_path) == expected(demo, 3)


@pytest.mark.parametrize("ending", [b"\r\n", b"\r"])
def test_records_with_other_line_endings_open_whole(tmp_path, ending):
    stored = STORED / "evaluation.jsonl"
    (tmp_path / "a.jsonl").write_bytes(stored.read_bytes().replace(b"\n", ending))
    assert list(read_records(tmp_path / "a.jsonl")) == read_jsonl(stored)


@pytest.mark.parametrize(
    ("sent", "status"),
    [(signal.SIGKILL, -9), pytest.param(signal.SIGINT, 130, marks=pytest.mark.slow)],
)
def test_a_killed_run_resumes(cli, tmp_path, sent, status):
    write_requests(tmp_path, 30)
    output = tmp_path / "answers.jsonl"
    arguments = [sys.executable, "-m", "lown", *map(str, command(tmp_path))]
    # A shell that runs the tests in the background leaves SIGINT ignored.
    with subprocess.Popen(
        arguments,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not (output.exists() and output.stat().st_size > 5000):
            time.sleep(0.005)
        process.send_signal(sent)
        assert b"Traceback" not in process.communicate()[1]
    before = list(read_records(output))
    assert process.returncode == status and 0 < len(before) < 30
    assert cli(*command(tmp_path))[0] == 0
    assert read_jsonl(output)[: len(before)] == before
    assert [index for index, _ in texts(tmp_path)] == [*range(30)]


def test_a_rerun_refuses_to_mix(cli, tmp_path):
    write_requests(tmp_path, 2)
    output = tmp_path / "answers.jsonl"
    cli(*command(tmp_path))
    before = output.read_bytes()

    def refused(message, *extra):
        kept = output.read_bytes()
        status, _, err = cli(*command(tmp_path, *extra))
        assert status == 2 and message in err and output.read_bytes() == kept

    assert cli(*command(tmp_path, "--batch-size", 1, "--policy", "lown"))[0] == 0
    assert output.read_bytes() == before
    refused("policy was 'unset', now 'baseline'", "--policy", "baseline")
    output.write_bytes(before.replace(b'"format_version": 2', b'"format_version": 3'))
    refused("newer lown")
    output.write_text("my notes")
    refused("not one of lown's records")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk(cli, tmp_path):
    write_requests(tmp_path, 1)
    (tmp_path / "answers.jsonl").symlink_to("/dev/full")
    status, _, err = cli(*command(tmp_path))
    assert status == 2 and "answers.jsonl: cannot be written (No space left" in err


@pytest.mark.parametrize(
    "damage",
    [
        lambda a, b, c: a + b + bytes(4096),
        lambda a, b, c: a + b[:100] + bytes(4096),
        lambda a, b, c: a + b[:-1] + bytes(4096),
        lambda a, b, c: a + bytes(100) + b[100:] + c,
        lambda a, b, c: bytes(4096),
    ],
    ids=["after a line", "inside a line", "for a newline", "in the middle", "nothing else"],
)
def test_zeros_after_a_power_cut_are_dropped(cli, demo, tmp_path, damage):
    write_requests(tmp_path, 3)
    cli(*command(tmp_path))
    output = tmp_path / "answers.jsonl"
    output.write_bytes(damage(*output.read_bytes().splitlines(keepends=True)))
    assert cli(*command(tmp_path))[0] == 0
    assert texts(tmp_path) == expected(demo, 3)


def test_a_binary_file_is_not_taken_for_damaged_records(tmp_path):
    (tmp_path / "a.mp4").write_bytes(b"\0\0\0\x18ftypisom" + bytes(100))
    with pytest.raises(ValueError, match="not one of lown's records"):
        list(read_records(tmp_path / "a.mp4"))


def test_records_into_a_pipe_and_a_csv(cli, demo, tmp_path):
    write_requests(tmp_path, 2)
    read_end, write_end = os.pipe()  # it has room for both records
    flags = ("--output", f"/dev/fd/{write_end}", "--csv", tmp_path / "a.csv")
    assert cli(*command(tmp_path, *flags))[0] == 0
    os.close(write_end)
    with os.fdopen(read_end) as pipe:
        records = list(map(json.loads, pipe))
    assert sorted((record["id"], record["text"]) for record in records) == expected(demo, 2)
    rows = read_csv(tmp_path / "a.csv")
    assert [(int(row["id"]), row["text"]) for row in rows] == expected(demo, 2)


def test_a_comparison_into_a_named_pipe(demo, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit((tmp_path / "pipe").read_text)
        comparison = compare(demo, demo_samples(2, steps=2), output=tmp_path / "pipe")
    assert len(received.result().splitlines()) == 4 and len(comparison.rows) == 2


@pytest.mark.parametrize("flag", ["--csv", "--output"])
@pytest.mark.parametrize("name", ["1.png", "hard", "soft"])
def test_an_output_may_not_name_an_input_image(cli, tmp_path, flag, name):
    write_requests(tmp_path, 2)
    before = (tmp_path / "1.png").read_bytes()
    (tmp_path / "hard").hardlink_to(tmp_path / "1.png")
    (tmp_path / "soft").symlink_to("1.png")
    status, _, err = cli(*command(tmp_path, flag, tmp_path / name, "--model", "./absent"))
    assert status == 2 and "would be overwritten" in err
    assert (tmp_path / "1.png").read_bytes() == before


def test_the_csv_follows_the_input_and_carries_its_labels(cli, tmp_path):
    write_requests(tmp_path, 2)
    first = {"id": "c", "prompt": "?", "image": "0.png", "metadata": {"place": "é", "n": [1]}}
    second = {"id": "a", "prompt": "?", "images": ["0.png", "1.png"], "metadata": "=1+1"}
    inserted = [{"id": "z", "prompt": "?"}, {"id": "y", "prompt": "?", "image": "absent.png"}]
    for rows in ([first, second], [*inserted, second, first]):
        write_jsonl(tmp_path / "requests.jsonl", rows)
        cli(*command(tmp_path, "--csv", tmp_path / "a.csv"))
    assert [(r["id"], r["images"], r["metadata"]) for r in read_csv(tmp_path / "a.csv")] == [
        ("z", "", ""),
        ("y", "absent.png", ""),
        ("a", '["0.png", "1.png"]', "'=1+1"),
        ("c", "0.png", '{"place": "é", "n": [1]}'),
    ]
    records = {record["id"]: record for record in read_records(tmp_path / "answers.jsonl")}
    assert (records["c"]["images"], records["c"]["metadata"]) == (["0.png"], first["metadata"])
    assert records["y"]["images"] == ["absent.png"] and "no such file" in records["y"]["error"]


@pytest.mark.parametrize("variables", [{}, {"WORLD_SIZE": "1", "LOCAL_RANK": "1"}])
def test_a_rank_with_no_others_does_everything(cli, demo, tmp_path, monkeypatch, variables):
    write_requests(tmp_path, 2)
    cli(*command(tmp_path))
    left = (tmp_path / "answers.jsonl").rename(tmp_path / "answers.jsonl.rank1").read_text()
    for name, value in {"RANK": "1", **variables}.items():
        monkeypatch.setenv(name, value)
    assert "2 of 2 requests" in cli(*command(tmp_path))[2]
    assert (tmp_path / "answers.jsonl").read_text() == left
    status, out, _ = cli(
        "evaluate", "--model", FIRST_DEMO, "--demo-task", "captions", "--steps", 2, "--limit", 1
    )
    assert status == 0 and "baseline" in out


@pytest.mark.parametrize("many", [False, True])
@pytest.mark.parametrize(
    "option",
    ["temperature=-1", "seed=-1", "steps=0", "block-length=0", "max-frames=0", "fps=-1"],
)
def test_a_bad_option_is_refused_before_the_model_loads(cli, tmp_path, option, many):
    files = ("--input", write_requests(tmp_path, 1), "--output", tmp_path / "a.jsonl")
    status, _, err = cli("generate", "Hi", "--model", "./absent", f"--{option}", *files * many)
    assert status == 2 and option.partition("=")[0].replace("-", "_") + " must be" in err


@pytest.mark.parametrize("edit", [{"metadata": {"n": 2}}, {"metadata": {"n": True}}, {}])
def test_edited_metadata_is_refused(cli, tmp_path, edit):
    write_jsonl(tmp_path / "requests.jsonl", [{"prompt": "?", "metadata": {"n": 1}}])
    assert cli(*command(tmp_path))[0] == 0
    write_jsonl(tmp_path / "requests.jsonl", [{"prompt": "?", **edit}])
    status, _, err = cli(*command(tmp_path))
    assert status == 2 and "the metadata of" in err and "line 1 has changed" in err


def test_numbers_that_json_lacks_are_null_in_metadata(cli, tmp_path):
    metadata = {"scores": [float("nan"), float("inf"), -float("inf"), 1.5], "word": "NaN"}
    write_jsonl(tmp_path / "requests.jsonl", [{"prompt": "?", "metadata": metadata}])
    for _ in range(2):  # the second run resumes
        assert cli(*command(tmp_path, "--csv", tmp_path / "a.csv"))[0] == 0
    (record,), (row,) = read_jsonl(tmp_path / "answers.jsonl"), read_csv(tmp_path / "a.csv")
    written = {"scores": [None, None, None, 1.5], "word": "NaN"}
    assert record["metadata"] == json.loads(row["metadata"]) == written


def test_a_users_own_lock_file_is_left_alone(cli, tmp_path):
    write_requests(tmp_path, 1)
    (tmp_path / "answers.jsonl.lock").write_text("mine")
    before = set(tmp_path.iterdir())
    assert cli(*command(tmp_path))[0] == 0
    assert (tmp_path / "answers.jsonl.lock").read_text() == "mine"
    assert set(tmp_path.iterdir()) == before | {tmp_path / "answers.jsonl"}
