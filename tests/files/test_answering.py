import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import filelock
import pytest

from lown.files.records import read_records
from tests.helpers import answer, demo_request, read_jsonl, torchrun, write_jsonl, write_requests

STORED = Path(__file__).parent / "format_1"


def command(folder, *extra):
    files = ("--input", folder / "requests.jsonl", "--output", folder / "answers.jsonl")
    return ("generate", "--model", "demo", "--device", "cpu", "--steps", 8, *files, *extra)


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
    assert all(record["format_version"] == 1 for record in records.values())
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


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_killed_run_resumes(cli, tmp_path, sent, status):
    write_requests(tmp_path, 60)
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
    assert process.returncode == status and 0 < len(before) < 60
    assert cli(*command(tmp_path))[0] == 0
    assert read_jsonl(output)[: len(before)] == before
    assert [index for index, _ in texts(tmp_path)] == [*range(60)]


def test_a_rerun_refuses_to_mix(cli, tmp_path):
    requests, output = write_requests(tmp_path, 2), tmp_path / "answers.jsonl"
    cli(*command(tmp_path))
    before = output.read_bytes()

    def refused(message, *extra):
        kept = output.read_bytes()
        status, _, err = cli(*command(tmp_path, *extra))
        assert status == 2 and message in err and output.read_bytes() == kept

    assert cli(*command(tmp_path, "--batch-size", 1, "--policy", "lown"))[0] == 0
    assert output.read_bytes() == before
    refused("policy was 'unset', now 'baseline'", "--policy", "baseline")
    refused("dtype was", "--dtype", "bfloat16")
    with filelock.FileLock(f"{output}.lock"):
        refused("another run")
    write_jsonl(requests, [{"prompt": "Other"}, *read_jsonl(requests)[1:]])
    refused("has changed")
    output.write_bytes(before.replace(b'"format_version": 1', b'"format_version": 2'))
    refused("newer lown")
    output.write_text("my notes")
    refused("not one of lown's records")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk(cli, tmp_path):
    write_requests(tmp_path, 1)
    (tmp_path / "answers.jsonl").symlink_to("/dev/full")
    status, _, err = cli(*command(tmp_path))
    assert status == 2 and "answers.jsonl: cannot be written (No space left" in err


def test_two_processes_give_the_answers_of_one(cli, demo, tmp_path):
    """And they take up the share that a killed process left behind."""
    write_requests(tmp_path, 2)
    cli(*command(tmp_path))
    left = (tmp_path / "answers.jsonl").rename(tmp_path / "answers.jsonl.rank3").read_text()
    write_requests(tmp_path, 7)
    done = torchrun("lown", *command(tmp_path))
    assert done.returncode == 0, done.stderr
    assert texts(tmp_path) == expected(demo, 7)
    assert (tmp_path / "answers.jsonl").read_text().startswith(left)
    assert [path.name for path in tmp_path.glob("answers*")] == ["answers.jsonl"]


def test_records_of_format_1_still_open_and_resume(cli, tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "stored")
    evaluate = ("evaluate", "--model", "demo", "--device", "cpu", "--steps", 2, "--limit", 1)
    assert (
        cli(*command(folder))[0] == cli(*evaluate, "--output", folder / "evaluation.jsonl")[0] == 0
    )
    for name in ("answers.jsonl", "evaluation.jsonl"):
        assert (folder / name).read_bytes() == (STORED / name).read_bytes()
